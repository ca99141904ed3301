// Reductions over the members' slots, in rank order, so that all ranks get the same bits.
#pragma once

#include "arithmetic.cuh"
#include "lane.cuh"
#include "move.cuh"

struct Fold {
  uint8_t* to;
  // Each member's term is at this offset in its window, except that this rank's is at `own`.
  // All are aligned, and readable to the end of their last vector.
  uint32_t offset;
  const uint8_t* own;
  int bytes, op;

  __device__ __forceinline__ const uint8_t* term(int index) const {
    return index == lane.own_index ? own : reinterpret_cast<uint8_t*>(lane.windows[index]) + offset;
  }
};

// Keeps kVectors times kTerms loads in flight for each thread.
template <class Type, int kVectors, int kTerms>
__device__ __forceinline__ void fold_shaped(const Fold& f) {
  constexpr int kStride = kLaneThreads * kVectorBytes;
  const int members = lane.members;
  for (int at = threadIdx.x * kVectorBytes; at < f.bytes; at += kVectors * kStride) {
    uint4 loaded[kVectors][kTerms] = {};
    const auto load_from = [&](int first) {
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        if (first + t >= members) break;
        const uint8_t* term = f.term(first + t) + at;
#pragma unroll
        for (int v = 0; v < kVectors; ++v)
          if (at + v * kStride < f.bytes) loaded[v][t] = load_vector(term + v * kStride);
      }
    };
    load_from(0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (at + v * kStride >= f.bytes) break;
      Accumulator<Type> total(loaded[v][0]);
      for (int first = 0;;) {
#pragma unroll
        for (int t = 0; t < kTerms; ++t)
          if (first + t > 0 && first + t < members) total.fold(f.op, loaded[v][t]);
        if (kVectors > 1 || (first += kTerms) >= members) break;
        load_from(first);
      }
      if (f.op == kAvg) total.divide(members);
      store_vector(f.to + at + v * kStride, f.bytes - at - v * kStride, total.rounded());
    }
  }
}

template <class Type>
__device__ __noinline__ void fold_typed(Fold f) {
  // Only the types that models use are worth a second shape's time to compile.
  if constexpr (std::is_same_v<typename Type::Wide, float>) {
    if (lane.members <= 2) return fold_shaped<Type, 4, 2>(f);
  }
  fold_shaped<Type, 1, 4>(f);
}

__device__ __forceinline__ void fold(int dtype, const Fold& f) {
  with_type(dtype, f.op, [&](auto type) { fold_typed<decltype(type)>(f); });
}

// Multiplies staged elements by the call's factor, in place.
static __device__ __noinline__ void scale(const CollectiveArgs& args, uint8_t* staged, int bytes) {
  double factor = args.factor;
  if (args.factor_at) {
    with_real(args.factor_dtype, [&](auto type) {
      using Type = decltype(type);
      factor = Type::widen(*reinterpret_cast<const typename Type::Element*>(args.factor_at));
    });
  }
  with_real(args.dtype, [&](auto type) {
    using Type = decltype(type);
    for (int at = threadIdx.x * kVectorBytes; at < bytes; at += kLaneThreads * kVectorBytes) {
      Accumulator<Type> elements(load_vector(staged + at));
#pragma unroll
      for (auto& value : elements.values) value = times(value, typename Type::Wide(factor));
      store_vector(staged + at, kVectorBytes, elements.rounded());
    }
  });
}
