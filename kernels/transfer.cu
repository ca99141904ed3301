// Send and receive. A sender offers its tag at its seat. The receiver that wants that tag takes
// the ring from that sender and answers. Then each block streams its share through a lane of the
// ring. The launcher runs transfers of one peer, direction and tag in order, and others at once.
#include "link.cuh"
#include "move.cuh"

struct Transfer {
  const TransferArgs& args;
  uint8_t *own_window, *peer_window;
  uint64_t sequence;

  __device__ explicit Transfer(const TransferArgs& args)
      : args(args),
        own_window(args.link->windows[args.rank]),
        peer_window(args.link->windows[args.peer]),
        sequence(args.seat->finished + 1) {}

  __device__ Pair& own() const {
    return reinterpret_cast<Pair*>(own_window + args.pairs_at)[args.peer];
  }
  __device__ Pair& theirs() const {
    return reinterpret_cast<Pair*>(peer_window + args.pairs_at)[args.rank];
  }

  __device__ uint64_t steps() const {
    const uint64_t step_bytes = uint64_t{gridDim.x} * args.slot_bytes;
    return (args.bytes + step_bytes - 1) / step_bytes;
  }
  __device__ uint64_t at(uint64_t step) const {
    return (step * gridDim.x + blockIdx.x) * args.slot_bytes;
  }
  __device__ int bytes(uint64_t step) const {
    return bytes_within(args.bytes, at(step), args.slot_bytes);
  }
  __device__ uint8_t* slot(uint8_t* sender_window, int receiver, uint64_t step) const {
    const uint64_t lane = uint64_t(receiver) * args.ring_lanes + blockIdx.x;
    return sender_window + args.rings_at + (lane * kRingSlots + step % kRingSlots) * args.slot_bytes;
  }

  // The whole block waits for a flag.
  __device__ bool await_all(const uint64_t* flag, uint64_t value) const {
    return __syncthreads_and(threadIdx.x != 0 || await_flag(args.link, args.peer, flag, value));
  }

  __device__ void signal(uint64_t* flag, uint64_t value) const {
    __syncthreads();
    if (threadIdx.x == 0) store_release(flag, value);
  }

  __device__ bool fits(const Terms& other) const {
    return other.bytes == args.bytes && other.dtype == args.dtype && args.dtype != kRefusedDtype;
  }

  __device__ void report_mismatch(const Terms& other, bool sending) const {
    // The host has already returned the error of a call that it refused.
    if (blockIdx.x != 0 || threadIdx.x != 0 || args.dtype == kRefusedDtype) return;
    const uint64_t rank = args.rank, peer = args.peer;
    if (sending)
      report(args.link, {kReportTransferDiffers, rank, peer, args.dtype, other.dtype, args.bytes,
                         other.bytes});
    else
      report(args.link, {kReportTransferDiffers, peer, rank, other.dtype, args.dtype, other.bytes,
                         args.bytes});
  }

  // Returns true in one thread, once every block has finished.
  __device__ bool leave_seat() const {
    __syncthreads();
    if (threadIdx.x != 0) return false;
    __threadfence();
    if (atomicInc(&args.seat->blocks_ended, gridDim.x - 1) != gridDim.x - 1) return false;
    args.seat->finished = sequence;
    return true;
  }
};

__device__ void publish(Terms& to, const Terms& terms) {
  store_relaxed(&to.bytes, terms.bytes);
  store_relaxed(&to.key, terms.key);
  store_relaxed(&to.dtype, terms.dtype);
  store_release(&to.sequence, terms.sequence);
}

__device__ Terms read_terms(const Terms& from) {
  return {load_relaxed(&from.sequence), load_relaxed(&from.bytes), load_relaxed(&from.key),
          load_relaxed(&from.dtype)};
}

extern "C" __global__ void __launch_bounds__(kLaneThreads, 2)
    transfer_send(const __grid_constant__ TransferArgs args) {
  if (__syncthreads_or(load_relaxed(&args.link->broken))) return;
  const Transfer t(args);
  if (blockIdx.x == 0 && threadIdx.x == 0)
    publish(t.theirs().offers[args.seat_index], {t.sequence, args.bytes, args.tag, args.dtype});
  if (!t.await_all(&t.own().answers[args.seat_index].sequence, t.sequence)) return;
  const Terms answer = read_terms(t.own().answers[args.seat_index]);
  if (!t.fits(answer)) {
    t.report_mismatch(answer, true);
  } else if (const uint64_t steps = t.steps(), before = answer.key; steps > 0) {
    const uint64_t* drained = &t.own().drained[blockIdx.x];
    for (uint64_t step = 0; step < steps; ++step) {
      if (step >= kRingSlots && !t.await_all(drained, before + step + 1 - kRingSlots)) return;
      copy(t.slot(t.own_window, args.peer, step), args.data + t.at(step), t.bytes(step));
      t.signal(&t.theirs().filled[blockIdx.x], before + step + 1);
    }
    if (!t.await_all(drained, before + steps)) return;
  }
  t.leave_seat();
}

__device__ bool swap(uint64_t* word, uint64_t expected, uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, value) == expected;
}

// A thread watches each of the peer's seats. The one that takes an offer with this tag answers it.
__device__ bool match_offer(const Transfer& t) {
  const TransferArgs& args = t.args;
  Pair& pair = t.own();
  __shared__ int winner;
  const int seat = threadIdx.x;
  if (seat == 0) winner = -1;
  __syncthreads();
  Terms offer;
  const auto settled = [&] {
    if (*static_cast<volatile int*>(&winner) >= 0) return true;
    const uint64_t taken = load_relaxed(&pair.taken[seat]);
    if (load_relaxed(&pair.offers[seat].sequence) <= taken) return false;
    const uint64_t sequence = load_acquire(&pair.offers[seat].sequence);
    offer = read_terms(pair.offers[seat]);
    offer.sequence = sequence;
    // The swap fails if another receive took the offer, and these terms are of a later one.
    if (offer.key != args.tag || !swap(&pair.taken[seat], taken, sequence)) return false;
    if (atomicCAS(&winner, -1, seat) != -1) store_relaxed(&pair.taken[seat], taken);
    return true;
  };
  if (!__syncthreads_and(seat >= kMaxTransfers || await(args.link, args.peer, settled))) return false;
  if (seat != winner) return true;
  if (!await(args.link, args.peer, [&] { return atomicExch(&pair.busy, 1) == 0; })) return false;
  __threadfence();
  const uint64_t before = load_relaxed(&pair.steps);
  store_relaxed(&pair.steps, before + t.steps());
  publish(t.theirs().answers[seat], {offer.sequence, args.bytes, before, args.dtype});
  publish(args.seat->match, {t.sequence, offer.bytes, before, offer.dtype});
  return true;
}

extern "C" __global__ void __launch_bounds__(kLaneThreads, 2)
    transfer_receive(const __grid_constant__ TransferArgs args) {
  if (__syncthreads_or(load_relaxed(&args.link->broken))) return;
  const Transfer t(args);
  if (blockIdx.x == 0 && !__syncthreads_and(match_offer(t))) return;
  if (!t.await_all(&args.seat->match.sequence, t.sequence)) return;
  const Terms match = read_terms(args.seat->match);
  if (!t.fits(match)) {
    t.report_mismatch(match, false);
  } else {
    for (uint64_t step = 0, steps = t.steps(); step < steps; ++step) {
      if (!t.await_all(&t.own().filled[blockIdx.x], match.key + step + 1)) return;
      copy(args.data + t.at(step), t.slot(t.peer_window, args.rank, step), t.bytes(step));
      t.signal(&t.theirs().drained[blockIdx.x], match.key + step + 1);
    }
  }
  if (t.leave_seat()) {
    __threadfence();
    atomicExch(&t.own().busy, 0);
  }
}
