// The one description of every dtype and reduction. It gives the same results as the host's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "layout.cuh"

// Sums and products of integers wrap, which is defined only without a sign.
template <class T>
struct Integer {
  using Element = T;
  using Wide = std::conditional_t<sizeof(T) == 8, T,
                                  std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>>;
  using Wrapping = std::make_unsigned_t<Wide>;
  static __device__ Wide widen(T x) { return x; }
  static __device__ T narrow(Wide x) { return static_cast<T>(x); }
  template <int kOp>
  static __device__ Wide fold(Wide a, Wide b) {
    if (kOp == kProduct) return Wrapping(a) * Wrapping(b);
    if (kOp == kMin) return a < b ? a : b;
    if (kOp == kMax) return a > b ? a : b;
    if (kOp == kBand) return a & b;
    if (kOp == kBor) return a | b;
    if (kOp == kBxor) return a ^ b;
    return Wrapping(a) + Wrapping(b);
  }
  static __device__ __noinline__ Wide divide(Wide sum, int terms) {
    return widen(narrow(sum)) / Wide(terms);
  }
  static constexpr bool kBitwise = true;
};

struct Boolean : Integer<uint8_t> {
  static __device__ Wide widen(uint8_t x) { return x != 0; }
  template <int kOp>
  static __device__ Wide fold(Wide a, Wide b) {
    return Integer::fold<kOp == kSum ? kBor : kOp>(a, b);
  }
};

// The rounding intrinsics keep nvcc from fusing a multiplication with an addition.
__device__ __forceinline__ float times(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double times(double a, double b) { return __dmul_rn(a, b); }

template <class T, class W>
struct Real {
  using Element = T;
  using Wide = W;
  static __device__ W widen(T x) { return static_cast<W>(x); }
  static __device__ T narrow(W x) { return static_cast<T>(x); }
  template <int kOp>
  static __device__ W fold(W a, W b) {
    if (kOp == kProduct) return times(a, b);
    if (kOp == kMin) return a < b || a != a ? a : b;
    if (kOp == kMax) return a > b || a != a ? a : b;
    return a + b;
  }
  static __device__ W divide(W sum, int terms) { return sum / W(terms); }
  static constexpr bool kBitwise = false;
};

// Only the product needs it: other reductions treat a complex number as two real ones.
template <class T>
struct Complex {
  struct Element {
    T real, imaginary;
  };
  using Wide = Element;
  static __device__ Wide widen(Element x) { return x; }
  static __device__ Element narrow(Wide x) { return x; }
  template <int>
  static __device__ Wide fold(Wide a, Wide b) {
    return {times(a.real, b.real) - times(a.imaginary, b.imaginary),
            times(a.real, b.imaginary) + times(a.imaginary, b.real)};
  }
  static __device__ Wide divide(Wide sum, int) { return sum; }
  static constexpr bool kBitwise = false;
};

// Calls use(Type{}) with the description of a dtype that has real arithmetic.
template <class Use>
__device__ __forceinline__ void with_real(int dtype, Use use) {
  switch (dtype) {
    case kBfloat16:
      return use(Real<__nv_bfloat16, float>{});
    case kFloat16:
      return use(Real<__half, float>{});
    case kFloat32:
    case kComplex64:
      return use(Real<float, float>{});
    default:
      return use(Real<double, double>{});
  }
}

template <class Use>
__device__ __forceinline__ void with_type(int dtype, int op, Use use) {
  if (op == kProduct && dtype == kComplex64) return use(Complex<float>{});
  if (op == kProduct && dtype == kComplex128) return use(Complex<double>{});
  switch (dtype) {
    case kBool:
      return use(Boolean{});
    case kInt8:
      return use(Integer<int8_t>{});
    case kUint8:
      return use(Integer<uint8_t>{});
    case kInt16:
      return use(Integer<int16_t>{});
    case kUint16:
      return use(Integer<uint16_t>{});
    case kInt32:
      return use(Integer<int32_t>{});
    case kUint32:
      return use(Integer<uint32_t>{});
    case kInt64:
      return use(Integer<int64_t>{});
    case kUint64:
      return use(Integer<uint64_t>{});
    default:
      return with_real(dtype, use);
  }
}

// One vector's elements, in the type that they accumulate in.
template <class Type>
struct Accumulator {
  using Element = typename Type::Element;
  static constexpr int kCount = sizeof(uint4) / sizeof(Element);
  typename Type::Wide values[kCount];

  __device__ __forceinline__ explicit Accumulator(uint4 vector) {
    Element elements[kCount];
    memcpy(elements, &vector, sizeof(vector));
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Type::widen(elements[i]);
  }

  template <int kOp>
  __device__ __forceinline__ void fold_each(const Accumulator& term) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = Type::template fold<kOp>(values[i], term.values[i]);
  }

  __device__ __forceinline__ void fold(int op, uint4 vector) {
    const Accumulator term(vector);
    if (op == kProduct) return fold_each<kProduct>(term);
    if (op == kMin) return fold_each<kMin>(term);
    if (op == kMax) return fold_each<kMax>(term);
    if (Type::kBitwise && op == kBand) return fold_each<kBand>(term);
    if (Type::kBitwise && op == kBor) return fold_each<kBor>(term);
    if (Type::kBitwise && op == kBxor) return fold_each<kBxor>(term);
    fold_each<kSum>(term);
  }

  __device__ __forceinline__ void divide(int terms) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Type::divide(values[i], terms);
  }

  __device__ __forceinline__ uint4 rounded() const {
    Element elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements[i] = Type::narrow(values[i]);
    uint4 vector;
    memcpy(&vector, elements, sizeof(vector));
    return vector;
  }
};
