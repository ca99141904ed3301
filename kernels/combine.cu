// Combine. A rank writes each of its experts' rows into the slot of the token's owner, at the row
// of the choice that it answers. The owner sums a token's rows in the order of its choices. Its own
// experts' rows are read in place, and with zero copy all rows are.
//
// A rank that has all stamps says that it holds. Its last block then waits for the peers' holds, or
// for a redo that leaves out ranks which are gone, after which it sums again by itself. With zero
// copy a rank holds only once it has summed, since the rows may be overwritten when all hold.
#include <cuda_bf16.h>

#include "expert_wait.cuh"

struct Terms {
  const uint4* rows[kMaxTopK];
  float weights[kMaxTopK];
};

static __shared__ Terms terms_of_warps[kBlockWarps];
// Where each rank's rows are, with zero copy.
static __shared__ const uint4* mapped_rows[kMaxRanks];

// Between two launches the caller may overwrite x, so then even its own rows go through the slot.
__device__ __forceinline__ bool reads_own_rows_in_place(const CombineArgs& args) {
  return args.call.mapped || (args.call.sends && args.call.receives);
}

__device__ __forceinline__ uint4* rows_in_slot(const ExpertArgs& args, int rank) {
  return reinterpret_cast<uint4*>(slot_of(args, rank) + kTableBytes);
}

// Where the rows of a local expert and owner begin, counting through all local experts.
__device__ __forceinline__ int first_row(const ExpertArgs& args, int expert, int owner) {
  return expert * args.size * args.max_tokens + int(args.ranges[expert * args.size + owner] >> 32);
}

__device__ __forceinline__ void send_first_rows(const ExpertArgs& args) {
  const int local = args.experts / args.size;
#pragma unroll 1
  for (int i = blockIdx.x * kExpertThreads + threadIdx.x; i < args.experts;
       i += turn.blocks * kExpertThreads) {
    const int owner = i / local, expert = i % local;
    if (turn.active[owner] && owner != args.rank)
      table_of(args, owner)[args.rank * local + expert] = first_row(args, expert, owner);
  }
}

__device__ __forceinline__ void send_rows(const CombineArgs& args, int rows) {
  const ExpertArgs& call = args.call;
  const int row_vectors = call.hidden / 8, kept = reads_own_rows_in_place(args) ? call.rank : -1;
  const int slot_rows = (call.slot_bytes - kTableBytes) / (2 * call.hidden);
  const Pieces pieces(row_vectors, rows, kDepth);
  const int tasks = rows * pieces.count;
  const auto entry_of = [&](int task) {
    return task < tasks ? load_pair(&call.returns[task / pieces.count]) : Return{};
  };
  Return next = entry_of(grid_warp());
#pragma unroll 1
  for (int task = grid_warp(); task < tasks; task += grid_warps()) {
    const Return entry = next;
    next = entry_of(task + grid_warps());
    const int owner = entry.place % (1 << kReturnRankBits), place = entry.place >> kReturnRankBits;
    if (owner == kept || !turn.active[owner] || place >= slot_rows) continue;
    const int first = task % pieces.count * pieces.vectors;
    const int left = min(pieces.vectors, row_vectors - first) - lane_index();
    const uint4* from = reinterpret_cast<const uint4*>(args.x) + int64_t{entry.row} * row_vectors +
                        first + lane_index();
    uint4* to = rows_in_slot(call, owner) + int64_t{place} * row_vectors + first + lane_index();
    uint4 data[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      if (i * kWarp < left) data[i] = __ldcs(from + i * kWarp);
    // The owner may have gone on without this rank, and be using the slot for another call.
    if (load_relaxed(&call.link->fence) > turn.era) return;
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      if (i * kWarp < left) to[i * kWarp] = data[i];
  }
}

// Returns whether all ranks made the same call, to answer the same dispatch.
__device__ __forceinline__ bool agree(const CombineArgs& args, uint64_t dispatch_call) {
  const ExpertArgs& call = args.call;
  bool same = true;
#pragma unroll 1
  for (int rank = threadIdx.x; rank < call.size; rank += kExpertThreads) {
    if (!turn.active[rank] || rank == call.rank) continue;
    const Signal& signal = signal_from(call, rank);
    const uint64_t signature = load_relaxed(&signal.signature),
                   detail = load_relaxed(&signal.detail);
    const uint64_t rows_at = load_relaxed(&signal.rows_at);
    const uint8_t* window = call.mapped ? call.mapped->windows[rank] : nullptr;
    mapped_rows[rank] = reinterpret_cast<const uint4*>(window + rows_at);
    same &= signature == call.signature && detail == dispatch_call;
    if (same && call.mapped && !window) {
      // The peer had not reached this call when its memory was to be mapped.
      break_link(call.link, kFailedTimeout, rank);
      same = false;
    }
  }
  return __syncthreads_and(same);
}

// Returns the row that answers a token's choice, or null if it adds no term.
__device__ __forceinline__ const uint4* find_row(const CombineArgs& args, int token, int k) {
  const ExpertArgs& call = args.call;
  const int64_t id = call.ids[token * call.top_k + k];
  const Route route = load_pair(&call.routes[token * call.top_k + k]);
  if (id != route.expert && id != -1) report_id(call, kReportOtherExpert, token, id, route.expert);
  const int local = call.experts / call.size, holder = route.expert / local;
  if (id != route.expert || route.position < 0 || !turn.active[holder]) return nullptr;
  const int64_t row_vectors = call.hidden / 8;
  const bool own = holder == call.rank;
  if (own ? !reads_own_rows_in_place(args) : !call.mapped)
    return rows_in_slot(call, call.rank) + (token * call.top_k + route.first) * row_vectors;
  const unsigned row = route.position + (own ? first_row(call, route.expert % local, holder)
                                             : __ldcg(&table_of(call, call.rank)[route.expert]));
  if (row >= call.experts * call.max_tokens) return nullptr;
  return (own ? reinterpret_cast<const uint4*>(args.x) : mapped_rows[holder]) + row * row_vectors;
}

// The warp lists a token's terms in the order of its choices, and returns how many there are.
__device__ __forceinline__ int list_terms(const CombineArgs& args, int token, Terms& terms) {
  int count = 0;
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < args.call.top_k; first += kWarp) {
    const int k = first + lane_index();
    const float weight = k < args.call.top_k ? args.weights[token * args.call.top_k + k] : 0;
    const uint4* row = k < args.call.top_k ? find_row(args, token, k) : nullptr;
    const unsigned present = __ballot_sync(~0u, row != nullptr);
    const int index = count + __popc(present & ((1u << lane_index()) - 1));
    if (row) terms.rows[index] = row, terms.weights[index] = weight;
    count += __popc(present);
  }
  __syncwarp();
  return count;
}

__device__ __forceinline__ uint4 weighted_sum(const Terms& terms, int count, int vector) {
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kDepth) {
    uint4 data[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      if (first + i < count) data[i] = __ldcs(terms.rows[first + i] + vector);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i >= count) break;
      const float weight = terms.weights[first + i];
      const uint32_t pairs[4] = {data[i].x, data[i].y, data[i].z, data[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[2 * j] = fmaf(__uint_as_float(pairs[j] << 16), weight, sums[2 * j]);
        sums[2 * j + 1] = fmaf(__uint_as_float(pairs[j] & 0xffff0000), weight, sums[2 * j + 1]);
      }
    }
  }
  uint4 rounded;
  auto* pairs = reinterpret_cast<__nv_bfloat162*>(&rounded);
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[j] = __floats2bfloat162_rn(sums[2 * j], sums[2 * j + 1]);
  return rounded;
}

__device__ __forceinline__ void sum_rows(const CombineArgs& args) {
  const int row_vectors = args.call.hidden / 8;
  const Pieces pieces(row_vectors, args.call.tokens, row_vectors);
  Terms& terms = terms_of_warps[threadIdx.x / kWarp];
#pragma unroll 1
  for (int task = grid_warp(); task < args.call.tokens * pieces.count; task += grid_warps()) {
    const int token = task / pieces.count, first = task % pieces.count * pieces.vectors;
    const int count = list_terms(args, token, terms),
              end = min(row_vectors, first + pieces.vectors);
    uint4* out = reinterpret_cast<uint4*>(args.out) + int64_t{token} * row_vectors;
#pragma unroll 1
    for (int vector = first + lane_index(); vector < end; vector += kWarp)
      out[vector] = weighted_sum(terms, count, vector);
  }
}

__device__ __forceinline__ bool lacks_a_member(const ExpertArgs& args) {
  bool lacks = false;
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kExpertThreads)
    lacks |= turn.fates[rank] == kFateGone;
  return __syncthreads_or(lacks) && turn.active[args.rank];
}

__device__ __forceinline__ void hold(const ExpertArgs& args, bool lacks) {
  if (turn.has_others && !lacks) raise_flag(args, &Signal::held, turn.attempt);
}

// Distrusts the rows of ranks whose kernels have failed, or that have begun to join anew since.
__device__ __forceinline__ void give_up_leavers(const ExpertArgs& args) {
  __syncthreads();
#pragma unroll 1
  for (int rank = threadIdx.x; rank < args.size; rank += kExpertThreads) {
    if (!turn.active[rank] || rank == args.rank) continue;
    const ExpertWindow* window = turn.windows[rank];
    const auto* link =
        reinterpret_cast<const Link*>(reinterpret_cast<const uint8_t*>(window) - kLinkBytes);
    if (load_relaxed(&link->broken) | !load_relaxed(&window->state.blocks))
      *fate_of(args, rank) = turn.fates[rank] = kFateGone;
  }
}

__device__ __forceinline__ Outcome close_attempt(const ExpertArgs& args, bool lacks) {
  if (!lacks && !turn.has_others) return Outcome::kArrived;
  const int members = __syncthreads_count(threadIdx.x < args.size && turn.active[threadIdx.x]);
  if (threadIdx.x == 0) turn.block = 0, turn.blocks = 1;
  // Two members need no holds: if one is lost, the other has nobody to disagree with.
  if (!lacks && members <= 2 && !args.mapped && args.size <= kExpertThreads)
    return Outcome::kArrived;
  return await_ranks(args, {&Signal::held, turn.attempt, lacks}, args.rank);
}

extern "C" __global__ void __launch_bounds__(kExpertThreads, 2)
    combine(const __grid_constant__ CombineArgs args) {
  const ExpertArgs& call = args.call;
  const size_t choices = call.tokens * call.top_k;
  if (call.sends)
    prefetch_range(call.returns,
                   sizeof(Return) * min(choices, size_t(call.experts) * call.max_tokens));
  prefetch_range(call.ranges, sizeof(int64_t) * call.experts);
  prefetch_range(call.ids, sizeof(int64_t) * choices);
  prefetch_range(call.routes, sizeof(Route) * choices);
  prefetch_range(args.weights, sizeof(float) * choices);
  const Receipt receipt = *call.receipt;
  if (!begin_turn(call)) return;
  const bool usable = receipt.call && receipt.shape == call.shape &&
                      receipt.tokens == call.tokens && receipt.top_k == call.top_k;
  // A whole call that involves no other rank has nothing to send or stamp.
  const bool alone = usable && call.sends && call.receives && !turn.has_others;
  if (call.sends && !alone) {
    if (!usable) {
      if (blockIdx.x == 0 && threadIdx.x == 0)
        report(call.link, {kReportOtherHandle, uint64_t(call.tokens), uint64_t(call.top_k)});
    } else if (call.mapped) {
      send_first_rows(call);
    } else {
      send_rows(args, receipt.rows);
    }
    stamp_call(call, !usable, receipt.call, args.rows_at);
  }
  if (!call.receives) return;
  if (!usable) return leave_turn(call);
  if (turn.has_others &&
      await_ranks(call, {&Signal::stamp, turn.call}, call.rank) == Outcome::kBroken)
    return;
  bool agreed;
  for (Outcome outcome = Outcome::kRedone; outcome != Outcome::kArrived;) {
    bool lacks = lacks_a_member(call);
    if (turn.block == 0 && !call.mapped) hold(call, lacks);
    agreed = !turn.has_others || agree(args, receipt.call);
    if (agreed && !lacks) sum_rows(args);
    if (turn.attempt == turn.call && !ends_last(call)) return;
    if (call.mapped && turn.has_others) {
      give_up_leavers(call);
      hold(call, lacks = lacks_a_member(call));
    }
    if ((outcome = close_attempt(call, lacks)) == Outcome::kBroken) return;
  }
  release_slot(call, kFateLost);
  if (alone && threadIdx.x < kWarp) count_call(call);
  if (threadIdx.x == 0 && !agreed) report_mismatch(call, receipt.call);
  if (threadIdx.x == 0 && turn.attempt != turn.call && !call.active)
    report(call.link, {kReportLoss});
}
