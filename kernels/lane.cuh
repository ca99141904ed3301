// A lane is one block of the collective kernel. These are its peers, and its rounds with them.
// One more warp than those that move data does the signalling, so that they need not wait for its
// fence.
#pragma once

#include "layout.cuh"
#include "link.cuh"
#include "move.cuh"

struct Lane {
  // The members, in rank order, as this launch found them in the link.
  CollectiveWindow* windows[kMaxRanks];
  uint16_t ranks[kMaxRanks];
  int members, own_index, root_index;
  // How much of a relayed piece each member reduces.
  int shard_bytes;
  uint64_t call, rounds_before, attempt;
  bool broken;
  // What the members' headers add up to.
  unsigned long long longest, balance;
};

static __shared__ Lane lane;

__device__ __forceinline__ void find_members(const CollectiveArgs& args) {
  if (threadIdx.x == kWarpThreads) {
    lane.call = args.window->calls;
    lane.rounds_before = args.window->rounds;
    lane.attempt = args.link->attempt;
    lane.broken = load_relaxed(&args.link->broken);
    lane.longest = args.header.longest;
    lane.balance = args.header.balance;
  }
  if (threadIdx.x < kWarpThreads) {
    int members = 0;
    for (int first = 0; first < args.size; first += kWarpThreads) {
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
    if (threadIdx.x == 0) {
      lane.members = members;
      lane.shard_bytes = args.take != kTakeRelayed
                             ? 0
                             : round_up(((1 << args.piece_shift) - 1) / members + 1, kVectorBytes);
    }
  }
  __syncthreads();
}

// Gives each other member to one thread of a warp.
template <class Visit>
__device__ __forceinline__ void for_each_peer(int warp, Visit visit) {
  if (threadIdx.x / kWarpThreads != warp) return;
  for (int index = threadIdx.x % kWarpThreads; index < lane.members; index += kWarpThreads)
    if (index != lane.own_index) visit(index, lane.ranks[index]);
}

constexpr int kSignalWarp = kLaneThreads / kWarpThreads, kHeaderWarp = kSignalWarp - 1;

__device__ __forceinline__ uint64_t stamp(int round) {
  return lane.attempt << kAttemptShift | (lane.rounds_before + round + 1);
}

// Says that the block has finished reading earlier steps. If it has staged or relayed anything
// since its last signal, this one publishes that.
__device__ __forceinline__ void signal_round(const CollectiveArgs& args, int round,
                                             bool publishes) {
  __syncthreads();
  for_each_peer(kSignalWarp, [&](int index, int) {
    uint64_t* const flag = &lane.windows[index]->flags[blockIdx.x][args.rank];
    publishes ? store_release(flag, stamp(round)) : store_relaxed(flag, stamp(round));
  });
}

__device__ __forceinline__ bool await_round(const CollectiveArgs& args, int round) {
  bool arrived = true;
  for_each_peer(kSignalWarp, [&](int, int rank) {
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
