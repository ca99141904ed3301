// Bounded waits, and reports to the host. No kernel traps or waits for ever.
#pragma once

#include "layout.cuh"
#include "ptx.cuh"

// Ends every wait on the link, now and in later launches, and tells the host why.
static __device__ void break_link(Link* link, int reason, int peer, uint64_t limit_nanos = 0) {
  if (atomicExch(&link->broken, 1) != 0) return;
  store_relaxed(&link->status->limit_nanos, limit_nanos);
  __threadfence_system();
  store_relaxed(&link->status->failure, peer << 8 | reason);
}

// Spins until ready() is true. Returns false, with the link broken, if `peer` is gone or late, or
// the host has aborted. A positive `limit_nanos` shortens the group's timeout.
template <class Ready>
__device__ __forceinline__ bool await(Link* link, int peer, Ready ready, uint64_t limit_nanos = 0) {
  // Reading the host's memory takes microseconds, so only a wait that has grown long does it.
  constexpr unsigned kPollsPerCheck = 512;
  uint64_t began = 0;
  for (unsigned polls = 1; !ready(); ++polls) {
    if (polls % kPollsPerCheck != 0) continue;
    if (load_relaxed(&link->broken)) return false;
    const Status* status = link->status;
    const uint64_t now = clock_nanos(), waited = began ? now - began : 0;
    if (!began) began = now;
    int reason = 0;
    if (waited > load_relaxed(&status->timeout_nanos) || (limit_nanos && waited > limit_nanos))
      reason = kFailedTimeout;
    if (load_relaxed(&status->absent[peer])) reason = kFailedLost;
    if (load_relaxed(&status->aborted)) reason = kFailedAborted;
    if (!reason) continue;
    // What the peer signalled before it left still counts.
    __threadfence_system();
    if (ready()) break;
    break_link(link, reason, peer, limit_nanos);
    return false;
  }
  return true;
}

// Waits for a flag that `peer` raises with store_release.
__device__ __forceinline__ bool await_flag(Link* link, int peer, const uint64_t* flag,
                                           uint64_t value, uint64_t limit_nanos = 0) {
  return await(link, peer, [=] { return load_acquire(flag) >= value; }, limit_nanos);
}

// Tells the host of a failed call that leaves the link usable. One thread calls it.
template <int kWords>
__device__ void report(Link* link, const uint64_t (&words)[kWords]) {
  const uint32_t index = atomicAdd(&link->reported, 1);
  Report* slot = &link->status->reports[index % kMaxReports];
  static_assert(sizeof(words) <= sizeof(slot->words));
  for (int i = 0; i < kWords; ++i) store_relaxed(&slot->words[i], words[i]);
  store_release(&slot->number, index + 1ull);
}
