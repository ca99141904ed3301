// A lane is one block of the collective kernel. These are its peers, and its rounds with them.
#pragma once

#include "layout.cuh"
#include "link.cuh"

struct Lane {
  // The members, in rank order, as this launch found them in the link.
  CollectiveWindow* windows[kMaxRanks];
  uint16_t ranks[kMaxRanks];
  int members, own_index, root_index;
  uint64_t call, rounds_before, attempt;
  bool broken;
  // What the members' headers add up to.
  unsigned long long longest, balance;
};

static __shared__ Lane lane;

__device__ __forceinline__ void find_members(const CollectiveArgs& args) {
  if (threadIdx.x == warpSize) {
    lane.call = args.window->calls;
    lane.rounds_before = args.window->rounds;
    lane.attempt = args.link->attempt;
    lane.broken = load_relaxed(&args.link->broken);
    lane.longest = args.header.longest;
    lane.balance = args.header.balance;
  }
  if (threadIdx.x < warpSize) {
    int members = 0;
    for (int first = 0; first < args.size; first += warpSize) {
      const int rank = first + threadIdx.x;
      uint8_t* window = rank < args.size ? args.link->windows[rank] : nullptr;
      const unsigned present = __ballot_sync(~0u, window != nullptr);
      const int index = members + __popc(present & ((1u << threadIdx.x) - 1));
      members += __popc(present);
      if (!window) continue;
      lane.windows[index] = reinterpret_cast<CollectiveWindow*>(window);
      lane.ranks[index] = rank;
      if (rank == args.rank) lane.own_index = index;
      if (rank == args.root) lane.root_index = index;
    }
    if (threadIdx.x == 0) lane.members = members;
  }
  __syncthreads();
}

// Gives each other member to one thread.
template <class Visit>
__device__ __forceinline__ void for_each_peer(Visit visit) {
  for (int index = threadIdx.x; index < lane.members; index += kLaneThreads)
    if (index != lane.own_index) visit(index, lane.ranks[index]);
}

__device__ __forceinline__ uint64_t stamp(int round) {
  return lane.attempt << kAttemptShift | (lane.rounds_before + round + 1);
}

// Publishes all that the block has written, and says that it has finished reading earlier steps.
__device__ __forceinline__ void signal_round(const CollectiveArgs& args, int round) {
  __syncthreads();
  for_each_peer([&](int index, int) {
    store_release(&lane.windows[index]->flags[blockIdx.x][args.rank], stamp(round));
  });
}

__device__ __forceinline__ bool await_round(const CollectiveArgs& args, int round) {
  bool arrived = true;
  for_each_peer([&](int, int rank) {
    arrived &= await_flag(args.link, rank, &args.window->flags[blockIdx.x][rank], stamp(round));
  });
  return __syncthreads_and(arrived);
}

// Two members need no round to announce their holds: if one is lost, the other has nobody left to
// disagree with.
__device__ __forceinline__ int hold_rounds() { return lane.members > 2; }

// The last lane to get here advances the counters, which every lane has read by then.
__device__ __forceinline__ void count_call(const CollectiveArgs& args, int rounds) {
  if (threadIdx.x != kLaneThreads - 1) return;
  if (gridDim.x > 1 && atomicInc(&args.window->lanes_begun, gridDim.x - 1) != gridDim.x - 1) return;
  args.window->calls = lane.call + 1;
  args.window->rounds = lane.rounds_before + rounds;
}
