// Every collective, as the pipeline that package collective describes. Each block is a lane, which
// moves one piece of every part in each step and waits only for the same lane of its peers.
#include "agreement.cuh"
#include "fold.cuh"

// Where one step of this lane lies.
struct Step {
  const CollectiveArgs& args;
  // In every part.
  uint64_t at;
  // In every window.
  uint32_t slot_offset;

  // A peer may still be reading the last call's slots until its header for this call arrives. So
  // first steps take turns between two slots, and later ones go round `depth` others.
  __device__ Step(const CollectiveArgs& args, int step, int depth)
      : args(args), at((uint64_t{gridDim.x} * step + blockIdx.x) << args.piece_shift) {
    const int slot = step == 0 ? lane.call % 2 : 2 + (step - 1) % depth;
    slot_offset = args.window->slots[slot][blockIdx.x] - reinterpret_cast<uint8_t*>(args.window);
  }

  __device__ int piece() const { return 1 << args.piece_shift; }
  __device__ int within(uint64_t size) const { return bytes_within(size, at, piece()); }

  __device__ uint8_t* slot(int index) const {
    return reinterpret_cast<uint8_t*>(lane.windows[index]) + slot_offset;
  }

  // Where in a slot the piece for a rank begins.
  __device__ int place_of(int rank) const {
    return args.splits_input ? rank << args.piece_shift : 0;
  }

  __device__ int shard_bytes() const {
    return vectors_in((piece() + lane.members - 1) / lane.members) * kVectorBytes;
  }

  __device__ const Part& own_part() const {
    return args.splits_input ? parts_of(args)[args.rank] : args.whole;
  }

  __device__ bool reduces() const { return args.take >= kTakeFolded; }

  // A fold reads this rank's term straight from its input, if that is as good as a slot.
  __device__ bool folds_from_input() const {
    return reduces() && args.op != kPremulSum &&
           aligned(own_part().given, within(own_part().sizes.given), kVectorBytes);
  }

  // Runs hop_of(index of a member, its part, offset in the piece) for every vector of every part.
  template <class HopOf>
  __device__ void move_parts(HopOf hop_of) const {
    const Part* parts = parts_of(args);
    // Pieces are often far larger than the parts, so cover only what the longest one needs.
    const int vectors = vectors_in(within(args.header.longest));
    const int shift = 32 - __clz(max(vectors, 1) - 1);
    move(vectors ? lane.members << shift : 0, [&](int vector) {
      const int index = vector >> shift;
      return hop_of(index, parts[lane.ranks[index]], (vector - (index << shift)) * kVectorBytes);
    });
  }

  __device__ void stage() const {
    uint8_t* const own_slot = slot(lane.own_index);
    const bool skip_own = folds_from_input();
    int staged_bytes = args.size << args.piece_shift;
    if (args.splits_input) {
      move_parts([&](int index, const Part& part, int offset) {
        const int bytes = skip_own && index == lane.own_index ? 0 : within(part.sizes.given);
        return Hop{part.given + at + offset, own_slot + place_of(lane.ranks[index]) + offset,
                   bytes - offset};
      });
    } else {
      staged_bytes = within(args.whole.sizes.given);
      const int shard = args.take == kTakeRelayed && skip_own ? shard_bytes() : 0;
      const int shard_at = lane.own_index * shard;
      move(vectors_in(staged_bytes), [&](int vector) {
        const int offset = vector * kVectorBytes;
        const bool skipped = offset >= shard_at && offset < shard_at + shard;
        return Hop{args.whole.given + at + offset, own_slot + offset,
                   skipped ? 0 : staged_bytes - offset};
      });
    }
    if (reduces() && args.op == kPremulSum) {
      __syncthreads();
      scale(args, own_slot, staged_bytes);
    }
  }

  __device__ void fold_range(uint8_t* to, int from, int bytes) const {
    const int place = place_of(args.rank) + from;
    const uint8_t* own =
        folds_from_input() ? own_part().given + at + from : slot(lane.own_index) + place;
    fold(args.dtype, {to, slot_offset + place, own, bytes, args.op});
  }

  // Reduces this rank's shard into its own slot, for the others to collect.
  __device__ void relay() const {
    const int from = lane.own_index * shard_bytes();
    fold_range(slot(lane.own_index) + from, from,
               bytes_within(within(args.whole.sizes.given), from, shard_bytes()));
  }

  __device__ void commit() const {
    const int place = place_of(args.rank);
    if (args.take == kTakeParts) {
      return move_parts([&](int index, const Part& part, int offset) {
        return Hop{slot(index) + place + offset, part.taken + at + offset,
                   within(part.sizes.taken) - offset};
      });
    }
    uint8_t* const to = args.whole.taken + at;
    const int bytes = within(args.whole.sizes.taken);
    if (args.take == kTakeFolded) return fold_range(to, 0, bytes);
    const bool relayed = args.take == kTakeRelayed;
    const bool is_source = !relayed && args.even && args.rank == args.root;
    const unsigned shard = relayed ? shard_bytes() : 0;
    move(is_source ? 0 : vectors_in(bytes), [&](int vector) {
      const int offset = vector * kVectorBytes;
      return Hop{slot(relayed ? offset / shard : lane.root_index) + place + offset, to + offset,
                 bytes - offset};
    });
  }
};

__device__ __forceinline__ void fail_mismatched(const CollectiveArgs& args) {
  count_call(args, 1 + hold_rounds());
  if (blockIdx.x != 0 || !await_round(args, 0)) return;
  if (threadIdx.x == 0) report_mismatch(args);
  if (!hold_rounds()) return;
  signal_round(args, 1);
  await_round(args, 1);
}

extern "C" __global__ void __launch_bounds__(kLaneThreads, 2)
    collective(const __grid_constant__ CollectiveArgs args) {
  find_members(args);
  if (lane.broken) return;
  send_header(args);
  const bool relayed = args.take == kTakeRelayed;
  // A step is staged before round r, held after r + lag, and read until signal r + lag + 2.
  const int lag = hold_rounds() + relayed, depth = lag + 3;
  static_assert(2 + 2 + 3 <= kLaneSlots);
  int steps = 1;
  for (int round = 0;; ++round) {
    const bool last = round == steps + lag;
    if (round < steps) Step(args, round, depth).stage();
    if (!last) signal_round(args, round);
    // Committing here, a round later than it may be, hides the signal's flight.
    if (round > lag) Step(args, round - lag - 1, depth).commit();
    if (last) return;
    if (round == 0) {
      const Verdict verdict = agree(args);
      if (verdict == Verdict::kMismatched) fail_mismatched(args);
      if (verdict != Verdict::kAgreed) return;
      const uint32_t pieces = (lane.longest + (1 << args.piece_shift) - 1) >> args.piece_shift;
      if (pieces > gridDim.x) steps = (pieces + gridDim.x - 1) / gridDim.x;
      count_call(args, steps + lag);
      if (blockIdx.x >= max(pieces, 1u)) return;
    }
    if (!await_round(args, round)) return;
    if (relayed && round < steps) Step(args, round, depth).relay();
  }
}

extern "C" __global__ void set_parts(const __grid_constant__ PartsArgs args) {
  args.to[threadIdx.x] = args.parts[threadIdx.x];
}
