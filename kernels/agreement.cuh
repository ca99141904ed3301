// The check that all ranks made the same call. Ranks that differ may have launched different
// numbers of lanes, and a header may come just as its sender is given up on. So the first lane
// alone reads the headers, and the others wait for its word.
#pragma once

#include "stall.cuh"

// The word in place of a count of steps, for a call that has failed.
constexpr uint32_t kEnded = ~0u;

__device__ __forceinline__ uint64_t go_word(uint32_t steps) {
  return uint64_t{lane.state.serial} << 32 | steps;
}

__device__ __forceinline__ void tell_lanes(const CollectiveArgs& args, uint32_t steps) {
  if (threadIdx.x == kLaneThreads) store_relaxed(&args.window->go, go_word(steps));
}

// Returns the first lane's word, or 0.
__device__ __forceinline__ uint32_t hear_leader(const CollectiveArgs& args) {
  const uint64_t word = load_relaxed(&args.window->go);
  return word >> 32 == lane.state.serial ? word : 0;
}

__device__ __forceinline__ int follow(const CollectiveArgs& args) {
  if (threadIdx.x == kLaneThreads - 1) {
    uint32_t steps;
    for (int polls = 1; !(steps = hear_leader(args)); ++polls)
      if (polls % 64 == 0 && (halted(args) || load_relaxed(&args.link->broken))) break;
    lane.steps = steps;
  }
  __syncthreads();
  return lane.steps == kEnded ? kRuleEnd : lane.steps ? kRuleGoOn : kRuleHalt;
}

// Ranks that differ still have the rounds of a call with no data, so that they stay in step.
static __device__ __noinline__ int fail_mismatched(const CollectiveArgs& args) {
  int ruling = await_flags(args, round_stall(args, 0, kWholeCall, 0, false));
  if (ruling == kRuleGoOn && hold_rounds()) {
    signal_round(args, 1, false);
    ruling = await_flags(args, round_stall(args, 1, kWholeCall, 0, true));
  }
  if (ruling != kRuleGoOn) return ruling;
  if (threadIdx.x == 0) report_mismatch(args);
  __syncthreads();
  tell_lanes(args, kEnded);
  return kRuleEnd;
}

// Returns kRuleGoOn, with the count of steps, if the call goes on.
__device__ __forceinline__ int agree(const CollectiveArgs& args, uint32_t& steps) {
  if (!leads()) {
    const int ruling = follow(args);
    steps = lane.steps;
    return ruling;
  }
  for (bool first = true;; first = false) {
    // A refusal differs even from another, so that it reports no loss.
    bool arrived = true, same = args.header.signature != 0;
    for_each_peer(kHeaderWarp, [&](int, int rank) {
      Header header = {};
      arrived = arrived && poll([&] { return read_header(args, rank, header); });
      same &= !differs(args, header);
      if (args.even) return;
      atomicMax(&lane.longest, header.longest);
      atomicAdd(&lane.balance, header.balance);
    });
    if (__syncthreads_and(arrived && same) && !(lane.balance & kValueMask)) break;
    if (__syncthreads_and(arrived)) return fail_mismatched(args);
    lane.longest = args.header.longest;
    lane.balance = lane.own_balance;
    const int ruling = consult(args, {nullptr, 0, kWholeCall, 0, false}, first);
    if (ruling != kRuleWait) return ruling;
  }
  const uint32_t pieces = (lane.longest + (1 << lane.piece_shift) - 1) >> lane.piece_shift;
  steps = pieces > lane.used ? (pieces + lane.used - 1) / lane.used : 1;
  tell_lanes(args, steps);
  if (threadIdx.x == 0) lane.steps = steps;
  return kRuleGoOn;
}
