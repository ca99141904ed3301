// What the first lanes of a call tell each other, so that all ranks know that they made the same.
#pragma once

#include "lane.cuh"

// Each word of a header carries the low bits of its call's number, and so needs no fence.
constexpr int kTagShift = 48;
constexpr uint64_t kValueMask = (1ull << kTagShift) - 1;
// Above the host's signature is how the kernel has cut the call.
constexpr int kCutShift = 36;
constexpr uint64_t kSignatureMask = (1ull << kCutShift) - 1;

__device__ __forceinline__ int call_parity() { return lane.state.calls % 2; }

__device__ __forceinline__ uint64_t call_tag() { return (lane.state.calls + 1) << kTagShift; }

__device__ __forceinline__ uint64_t signature(const CollectiveArgs& args) {
  return args.header.signature | uint64_t(lane.used << 4 | lane.piece_shift) << kCutShift;
}

// Hashes one transfer. Its giver adds the hash and its taker subtracts it.
__device__ __forceinline__ uint64_t mix(uint64_t from, uint64_t to, uint64_t bytes) {
  const uint64_t x = (bytes << 22 | from << 11 | to) * 0xbf58476d1ce4e5b9;
  return (x ^ x >> 29) * 0x94d049bb133111eb >> 16;
}

// A warp calls it.
__device__ __forceinline__ uint64_t publish_sizes(const CollectiveArgs& args) {
  uint64_t balance = 0;
  for (int index = warp_thread(); index < lane.members; index += kWarpThreads) {
    const int rank = lane.ranks[index];
    const Sizes sizes = args.window->sizes[call_parity()][rank] = part_for(args, rank).sizes;
    balance += mix(args.rank, rank, sizes.given) - mix(rank, args.rank, sizes.taken);
  }
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
    balance += __shfl_xor_sync(kWholeWarp, balance, distance);
  return balance;
}

__device__ __forceinline__ void write_header(const CollectiveArgs& args, int index, uint64_t tag,
                                             uint64_t balance) {
  uint64_t* words = lane.windows[index]->headers[call_parity()][args.rank];
  store_relaxed(&words[0], tag | signature(args));
  store_relaxed(&words[1], tag | args.header.longest);
  store_relaxed(&words[2], tag | (balance & kValueMask));
}

__device__ __forceinline__ void send_header(const CollectiveArgs& args) {
  if (!in_warp(kHeaderWarp)) return;
  const uint64_t balance = args.even ? 0 : publish_sizes(args);
  for_each_peer(kHeaderWarp,
                [&](int index, int) { write_header(args, index, call_tag(), balance); });
  if (warp_thread() != 0) return;
  lane.own_balance = lane.balance = balance;
  lane.longest = args.header.longest;
}

// Returns false if that rank's header for this call has not arrived.
__device__ __forceinline__ bool read_header(const CollectiveArgs& args, int rank, Header& header) {
  const uint64_t* words = args.window->headers[call_parity()][rank];
  header = {load_relaxed(&words[0]) ^ call_tag(), load_relaxed(&words[1]) ^ call_tag(),
            load_relaxed(&words[2]) ^ call_tag()};
  return (header.signature | header.longest | header.balance) <= kValueMask;
}

__device__ __forceinline__ bool differs(const CollectiveArgs& args, const Header& header,
                                        uint64_t compared = ~0ull) {
  return (header.signature ^ signature(args)) & compared ||
         (args.even && header.longest != args.header.longest);
}

// One thread reports a rank whose header differs in these bits, if there is one.
__device__ __forceinline__ bool report_calls(const CollectiveArgs& args, uint64_t compared) {
  const uint64_t own = args.rank;
  for (int index = 0; index < lane.members; ++index) {
    const uint64_t rank = lane.ranks[index];
    Header header;
    if (rank == own || !read_header(args, rank, header) || !differs(args, header, compared))
      continue;
    report(args.link, {kReportCallsDiffer, own, rank, args.header.signature,
                       header.signature & kSignatureMask, args.header.longest, header.longest});
    return true;
  }
  return false;
}

// One thread finds two ranks that differ, once their first flags have published their sizes.
__device__ __forceinline__ void report_mismatch(const CollectiveArgs& args) {
  // The host has already returned the error of a call that it refused.
  if (args.header.signature == 0 || report_calls(args, kSignatureMask)) return;
  for (int giver = 0; giver < lane.members && !args.even; ++giver) {
    for (int taker = 0; taker < lane.members; ++taker) {
      const uint64_t from = lane.ranks[giver], to = lane.ranks[taker];
      const uint64_t given = load_relaxed(&lane.windows[giver]->sizes[call_parity()][to].given);
      const uint64_t taken = load_relaxed(&lane.windows[taker]->sizes[call_parity()][from].taken);
      if (given != taken)
        return report(args.link,
                      {kReportSizesDiffer, from, to, args.header.signature, 0, given, taken});
    }
  }
  report_calls(args, ~0ull);
}
