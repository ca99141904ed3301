// Copies by a whole block, in 16-byte vectors, to and from memory of any alignment.
#pragma once

#include "layout.cuh"

constexpr int kVectorBytes = sizeof(uint4);

__device__ __forceinline__ int vectors_in(int bytes) {
  return (bytes + kVectorBytes - 1) / kVectorBytes;
}

__device__ __forceinline__ bool aligned(const void* address, int bytes, int unit) {
  return ((reinterpret_cast<uintptr_t>(address) | bytes) & (unit - 1)) == 0;
}

// The first `bytes` of a vector, for a tail or a view that is not aligned. The rest reads as zeros.
static __device__ __noinline__ uint4 load_ragged(const uint8_t* from, int bytes) {
  uint32_t words[4] = {};
  if (aligned(from, bytes, 4)) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (4 * i < bytes) words[i] = reinterpret_cast<const uint32_t*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i)
      if (i < bytes) words[i / 4] |= uint32_t{from[i]} << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

static __device__ __noinline__ void store_ragged(uint8_t* to, int bytes, uint4 vector) {
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
  if (aligned(to, bytes, 4)) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (4 * i < bytes) reinterpret_cast<uint32_t*>(to)[i] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i)
      if (i < bytes) to[i] = words[i / 4] >> i % 4 * 8;
  }
}

// Nothing is read twice, so loads and stores pass by the L1 cache.
__device__ __forceinline__ uint4 load_vector(const uint8_t* from) {
  return __ldcg(reinterpret_cast<const uint4*>(from));
}

// `bytes` is what is left of the view from `to` on, and may be more than a vector.
__device__ __forceinline__ void store_vector(uint8_t* to, int bytes, uint4 vector) {
  bytes = min(bytes, kVectorBytes);
  if (aligned(to, bytes, kVectorBytes))
    __stcg(reinterpret_cast<uint4*>(to), vector);
  else
    store_ragged(to, bytes, vector);
}

// One vector's way. Nothing moves unless `bytes` is positive.
struct Hop {
  const uint8_t* from;
  uint8_t* to;
  int bytes;
};

// Moves hop_of(0) to hop_of(vectors - 1), with several loads in flight for each thread.
template <class HopOf>
__device__ __forceinline__ void move(int vectors, HopOf hop_of) {
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < vectors; first += kInFlight * kLaneThreads) {
    Hop hops[kInFlight];
    uint4 loaded[kInFlight];
    bool ragged = false;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kLaneThreads;
      Hop& hop = hops[i] = index < vectors ? hop_of(index) : Hop{};
      hop.bytes = min(hop.bytes, kVectorBytes);
      if (hop.bytes <= 0) continue;
      if (aligned(hop.from, hop.bytes, kVectorBytes) && aligned(hop.to, 0, kVectorBytes)) {
        loaded[i] = load_vector(hop.from);
      } else {
        ragged = true;
        hop.bytes = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (hops[i].bytes > 0) __stcg(reinterpret_cast<uint4*>(hops[i].to), loaded[i]);
    if (!ragged) continue;
#pragma unroll 1
    for (int index = first; index < min(vectors, first + kInFlight * kLaneThreads);
         index += kLaneThreads) {
      const Hop hop = hop_of(index);
      const int bytes = min(hop.bytes, kVectorBytes);
      if (bytes <= 0) continue;
      store_vector(hop.to, bytes,
                   aligned(hop.from, bytes, kVectorBytes) ? load_vector(hop.from)
                                                          : load_ragged(hop.from, bytes));
    }
  }
}

__device__ __forceinline__ void copy(uint8_t* to, const uint8_t* from, int bytes) {
  move(vectors_in(bytes), [=](int index) {
    const int at = index * kVectorBytes;
    return Hop{from + at, to + at, bytes - at};
  });
}

// How many of a view's `size` bytes lie in the range of at most `most` bytes that begins at `at`.
__device__ __forceinline__ int bytes_within(uint64_t size, uint64_t at, int most) {
  return at < size ? static_cast<int>(min(size - at, static_cast<uint64_t>(most))) : 0;
}
