// What dispatch and combine share: a call's turn in its slot, and its signals to the peers.
//
// A call waits until its peers have released the slot, sends, and stamps. It then waits for their
// stamps, receives, and releases. A launch runs the first half, the second, or both.
//
// A call is over in microseconds and its code is seldom in cache, so loops stay rolled unless that
// costs loads in flight.
#pragma once

#include "layout.cuh"
#include "link.cuh"

constexpr int kWarp = 32;
constexpr int kBlockWarps = kExpertThreads / kWarp;
// How many 16-byte loads a thread has in flight.
constexpr int kDepth = 8;

enum class Outcome { kArrived, kRedone, kBroken };

struct Turn {
  // A rank that was given up has no window.
  ExpertWindow* windows[kMaxRanks];
  bool active[kMaxRanks], awaited[kMaxRanks];
  uint8_t fates[kMaxRanks];
  Ranks missing;
  uint64_t call, era, attempt;
  int slot;
  // This block's place among those that share the work. Block 0 leads.
  int block, blocks;
  bool has_others;
  Outcome outcome;
};

static __shared__ Turn turn;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
// Neighbouring warps are in different blocks, so that a small call spreads over the GPU.
__device__ __forceinline__ int grid_warp() {
  return threadIdx.x / kWarp * turn.blocks + turn.block;
}
__device__ __forceinline__ int grid_warps() { return turn.blocks * kBlockWarps; }
__device__ __forceinline__ int divide_up(int size, int unit) { return (size + unit - 1) / unit; }

__device__ __forceinline__ uint8_t* slot_of(const ExpertArgs& args, int rank) {
  return reinterpret_cast<uint8_t*>(turn.windows[rank] + 1) + turn.slot * args.slot_bytes;
}

__device__ __forceinline__ int32_t* table_of(const ExpertArgs& args, int rank) {
  return reinterpret_cast<int32_t*>(slot_of(args, rank));
}

__device__ __forceinline__ Signal& signal_from(const ExpertArgs& args, int rank) {
  return args.window->signals[turn.slot][rank];
}

__device__ __forceinline__ Signal& signal_to(const ExpertArgs& args, int rank) {
  return turn.windows[rank]->signals[turn.slot][args.rank];
}

// Routes and returns are pairs of words, which take one access each.
template <class Pair>
__device__ __forceinline__ Pair load_pair(const Pair* from) {
  const uint2 words = __ldcg(reinterpret_cast<const uint2*>(from));
  Pair pair;
  static_assert(sizeof(pair) == sizeof(words));
  memcpy(&pair, &words, sizeof(pair));
  return pair;
}

template <class Pair>
__device__ __forceinline__ void store_pair(Pair* to, Pair pair) {
  uint2 words;
  memcpy(&words, &pair, sizeof(pair));
  *reinterpret_cast<uint2*>(to) = words;
}

// Starts the first lines of a range on their way from memory, each block its own.
__device__ __forceinline__ void prefetch_range(const void* first, size_t bytes) {
  const size_t offset = (size_t{threadIdx.x} * gridDim.x + blockIdx.x) * 128;
  if (offset < bytes) prefetch_l2(static_cast<const uint8_t*>(first) + offset);
}

// Cuts rows into pieces of whole warp-wide accesses, so that every warp gets one if it can.
struct Pieces {
  int count, vectors;

  __device__ Pieces(int row_vectors, int rows, int most_accesses) {
    const int accesses = divide_up(row_vectors, kWarp);
    const int each = min(most_accesses, divide_up(accesses, max(1, grid_warps() / max(1, rows))));
    count = divide_up(accesses, each);
    vectors = divide_up(accesses, count) * kWarp;
  }
};

// One warp counts the call, once every block has begun its turn.
__device__ __forceinline__ void count_call(const ExpertArgs& args) {
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kWarp)
    args.window->state.left_out[turn.slot][rank] = !turn.active[rank];
  if (threadIdx.x == 0) {
    args.window->state.tickets[turn.slot] = args.ticket;
    args.window->state.calls = turn.call;
  }
}

// Ends the block's send. The last block stamps the call at every active rank, this one included.
// If any thread of the grid says `refuse`, the ranks are told that the call was refused.
__device__ __forceinline__ void stamp_call(const ExpertArgs& args, bool refuse, uint64_t detail,
                                           uint64_t rows_at = 0) {
  constexpr uint32_t kRefusal = 1 << 16;
  const uint32_t own = __syncthreads_or(refuse) ? 1 + kRefusal : 1;
  if (threadIdx.x >= kWarp) return;
  uint32_t sent = 0;
  if (threadIdx.x == 0) sent = add_acquire_release(&args.window->state.blocks_sent, own) + own;
  sent = __shfl_sync(~0u, sent, 0);
  if (sent % kRefusal != turn.blocks) return;
  __syncwarp();
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kWarp) {
    if (!turn.active[rank]) continue;
    Signal& signal = signal_to(args, rank);
    store_relaxed(&signal.signature, sent < kRefusal ? args.signature : 0);
    store_relaxed(&signal.detail, detail);
    store_relaxed(&signal.rows_at, rows_at);
    if (turn.has_others) {
      store_release(&signal.stamp, turn.call);
    } else {
      // Only this GPU reads the stamp, and a fence that stays on it is cheaper.
      __threadfence();
      store_relaxed(&signal.stamp, turn.call);
    }
  }
  if (threadIdx.x == 0) args.window->state.blocks_sent = 0;
  count_call(args);
}

// Raises a flag that publishes no data. Ranks that are left out get it too, since they may be back.
__device__ __forceinline__ void raise_flag(const ExpertArgs& args, uint64_t Signal::* flag,
                                           uint64_t value) {
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kExpertThreads)
    if (turn.windows[rank]) store_relaxed(&(signal_to(args, rank).*flag), value);
}

// Ends the block's receive, and returns whether it is the last. No fence is needed: every load from
// the slot has delivered its value to a store that precedes the barrier.
__device__ __forceinline__ bool ends_last(const ExpertArgs& args) {
  __syncthreads();
  const uint32_t last = turn.blocks - 1;
  return __syncthreads_or(threadIdx.x == 0 &&
                          atomicInc(&args.window->state.blocks_ended, last) == last);
}

// The last block frees the slot, and takes ranks with that fate or a worse one out of the mask.
__device__ __forceinline__ void release_slot(const ExpertArgs& args, uint32_t fate) {
  raise_flag(args, &Signal::released, turn.call);
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kExpertThreads)
    if (args.active && turn.fates[rank] >= fate) args.active[rank] = 0;
}

// Ends a call that this rank has refused or dropped, without waiting for its peers.
__device__ __forceinline__ void leave_turn(const ExpertArgs& args) {
  if (ends_last(args)) raise_flag(args, &Signal::released, turn.call);
}

// Reports the first wrong id that any thread finds in a call.
static __device__ __noinline__ void report_id(const ExpertArgs& args, uint64_t what, uint64_t token,
                                              uint64_t id, uint64_t expected) {
  auto* faulted = reinterpret_cast<unsigned long long*>(&args.window->state.faulted);
  if (atomicExch(faulted, turn.call) != turn.call) report(args.link, {what, token, id, expected});
}

// One thread reports the first peer whose signature differs, or whose detail is not
// `dispatch_call`.
static __device__ __noinline__ void report_mismatch(const ExpertArgs& args,
                                                    uint64_t dispatch_call) {
#pragma unroll 1
  for (uint64_t rank = 0; rank < args.size; ++rank) {
    if (!turn.active[rank] || rank == args.rank) continue;
    const Signal& signal = signal_from(args, rank);
    const uint64_t signature = load_relaxed(&signal.signature),
                   detail = load_relaxed(&signal.detail);
    if (signature != args.signature)
      return report(args.link, {kReportExpertCallsDiffer, rank, args.signature, signature});
    if (dispatch_call && detail != dispatch_call)
      return report(args.link, {kReportDispatchesDiffer, rank, dispatch_call, detail});
  }
}
