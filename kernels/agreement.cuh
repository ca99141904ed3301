// The check that all ranks made the same call. Ranks that differ may have launched different
// numbers of lanes, so the first lane sends the header, and every lane reads it before any flag.
#pragma once

#include "lane.cuh"

// Each word of a header carries the low bits of its call's number, and so needs no fence.
constexpr int kTagShift = 48;
constexpr uint64_t kValueMask = (1ull << kTagShift) - 1;

__device__ __forceinline__ uint64_t call_tag() { return (lane.call + 1) << kTagShift; }

__device__ __forceinline__ const Part* parts_of(const CollectiveArgs& args) {
  return args.size <= kInlineParts ? args.parts : args.window->parts;
}

__device__ __forceinline__ void send_header(const CollectiveArgs& args) {
  if (blockIdx.x != 0) return;
  for_each_peer(kHeaderWarp, [&](int index, int) {
    uint64_t* words = lane.windows[index]->headers[lane.call % 2][args.rank];
    store_relaxed(&words[0], call_tag() | args.header.signature);
    store_relaxed(&words[1], call_tag() | args.header.longest);
    store_relaxed(&words[2], call_tag() | (args.header.balance & kValueMask));
  });
  if (args.even) return;
  for (int rank = threadIdx.x; rank < args.size; rank += blockDim.x)
    args.window->sizes[lane.call % 2][rank] = parts_of(args)[rank].sizes;
}

// Returns false if that rank's header for this call has not arrived.
__device__ __forceinline__ bool read_header(const CollectiveArgs& args, int rank, Header& header) {
  const uint64_t* words = args.window->headers[lane.call % 2][rank];
  header = {load_relaxed(&words[0]) ^ call_tag(), load_relaxed(&words[1]) ^ call_tag(),
            load_relaxed(&words[2]) ^ call_tag()};
  return (header.signature | header.longest | header.balance) <= kValueMask;
}

__device__ __forceinline__ bool differs(const CollectiveArgs& args, const Header& header) {
  return header.signature != args.header.signature ||
         (args.even && header.longest != args.header.longest);
}

enum class Verdict { kAgreed, kMismatched, kBroken };

__device__ __forceinline__ Verdict agree(const CollectiveArgs& args) {
  bool arrived = true, same = true;
  for_each_peer(kHeaderWarp, [&](int, int rank) {
    Header header;
    arrived &= await(args.link, rank, [&] { return read_header(args, rank, header); });
    same &= !differs(args, header);
    if (args.even) return;
    atomicMax(&lane.longest, header.longest);
    atomicAdd(&lane.balance, header.balance);
  });
  if (__syncthreads_and(arrived && same))
    return lane.balance & kValueMask ? Verdict::kMismatched : Verdict::kAgreed;
  return __syncthreads_and(arrived) ? Verdict::kMismatched : Verdict::kBroken;
}

// One thread finds two ranks that differ, once their first flags have published their sizes.
__device__ __forceinline__ void report_mismatch(const CollectiveArgs& args) {
  // The host has already returned the error of a call that it refused.
  if (args.header.signature == 0) return;
  const uint64_t own = args.rank;
  for (int index = 0; index < lane.members; ++index) {
    const uint64_t rank = lane.ranks[index];
    Header header;
    if (rank != own && read_header(args, rank, header) && differs(args, header))
      return report(args.link, {kReportCallsDiffer, own, rank, args.header.signature,
                                header.signature, args.header.longest, header.longest});
  }
  for (int giver = 0; giver < lane.members; ++giver) {
    for (int taker = 0; taker < lane.members; ++taker) {
      const uint64_t from = lane.ranks[giver], to = lane.ranks[taker];
      const uint64_t given = load_relaxed(&lane.windows[giver]->sizes[lane.call % 2][to].given);
      const uint64_t taken = load_relaxed(&lane.windows[taker]->sizes[lane.call % 2][from].taken);
      if (given != taken)
        return report(args.link,
                      {kReportSizesDiffer, from, to, args.header.signature, 0, given, taken});
    }
  }
}
