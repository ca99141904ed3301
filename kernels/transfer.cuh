// One lane's part in sends and receives. A sender offers its tag. Each lane of the receiver matches
// the offer, promises it the next steps of its ring from that sender, and answers. Then the
// sender's lane fills those steps and the receiver's drains them. Lanes never wait for each other.
#pragma once

#include "link.cuh"
#include "move.cuh"

__device__ __forceinline__ TransferWindow& window_of(const TransferArgs& args, int rank) {
  return *reinterpret_cast<TransferWindow*>(args.link->windows[rank] + args.window_at);
}

__device__ __forceinline__ Pair& pair_in(TransferWindow& window, int peer) {
  return reinterpret_cast<Pair*>(&window + 1)[peer];
}

__device__ __forceinline__ void write_terms(Terms& to, const Terms& terms) {
  store_relaxed(&to.bytes, terms.bytes);
  store_relaxed(&to.key, terms.key);
  store_relaxed(&to.dtype, terms.dtype);
}

__device__ __forceinline__ Terms read_terms(const Terms& from) {
  return {load_relaxed(&from.ticket), load_relaxed(&from.bytes), load_relaxed(&from.key),
          load_relaxed(&from.dtype)};
}

// One unfinished seat. The functions from match() on are called by the whole block.
struct Mover {
  const TransferArgs& args;
  TransferWindow& window;
  const int index, lane;
  const Seat& seat;
  Share& share;
  const Transfer& transfer;
  Pair& pair;

  __device__ Mover(const TransferArgs& args, TransferWindow& window, int index)
      : args(args),
        window(window),
        index(index),
        lane(blockIdx.x),
        seat(window.seats[index]),
        share(window.shares[lane][index]),
        transfer(seat.transfer),
        pair(pair_in(window, transfer.peer)) {}

  __device__ bool matched() const { return share.matched == seat.ticket; }

  // Pieces are dealt to the lanes in turn, and are small enough to give each of them some.
  __device__ uint32_t piece_bytes() const {
    constexpr uint64_t kUnit = kSpanBytes;
    return min((transfer.bytes / (kUnit * args.lanes) + 1) * kUnit, uint64_t(args.slot_bytes));
  }

  __device__ uint64_t steps() const {
    const uint64_t pieces = (transfer.bytes + piece_bytes() - 1) / piece_bytes();
    return (pieces + args.lanes - 1 - lane) / args.lanes;
  }

  __device__ uint64_t& steps_done() const {
    return transfer.sending ? pair.written[lane] : pair.read[lane];
  }

  // How far the ring lets the share go now. Shares use the ring in the order of their answers.
  __device__ uint64_t reach() const {
    const uint64_t done = steps_done();
    const uint64_t allowed = transfer.sending ? load_acquire(&pair.drained[lane]) + kRingSlots
                                              : load_acquire(&pair.filled[lane]);
    return done == share.next ? min(allowed, share.end) : share.next;
  }

  __device__ bool complete() const {
    return share.next == share.end && (!transfer.sending || share.first == share.end ||
                                       load_acquire(&pair.drained[lane]) >= share.end);
  }

  __device__ bool can_advance() const {
    if (matched()) return reach() > share.next || complete();
    if (transfer.sending) return load_acquire(&window.answers[lane][index].ticket) == seat.ticket;
    return window.shares[lane][seat.after].matched >= seat.after_ticket &&
           load_relaxed(&pair.offered) != share.offers_seen;
  }

  // One thread. Sides that do not fit take no steps.
  __device__ void settle_terms(const Terms& other, uint64_t first) const {
    const bool fits = other.bytes == transfer.bytes && other.dtype == transfer.dtype &&
                      transfer.dtype != kRefusedDtype;
    share.matched = seat.ticket;
    share.first = share.next = first;
    share.end = first + (fits ? steps() : 0);
    share.offers_seen = 0;
    // The host has already returned the error of a call that it refused.
    if (fits || lane != 0 || transfer.dtype == kRefusedDtype) return;
    const uint64_t rank = args.rank, peer = transfer.peer, dtype = transfer.dtype;
    if (transfer.sending)
      report(args.link,
             {kReportTransferDiffers, rank, peer, dtype, other.dtype, transfer.bytes, other.bytes});
    else
      report(args.link,
             {kReportTransferDiffers, peer, rank, other.dtype, dtype, other.bytes, transfer.bytes});
  }

  __device__ void match() const {
    if (transfer.sending) {
      if (threadIdx.x == 0) {
        const Terms answer = read_terms(window.answers[lane][index]);
        settle_terms(answer, answer.key);
      }
      return;
    }
    __shared__ unsigned long long oldest;
    if (threadIdx.x == 0) {
      oldest = ~0ull;
      share.offers_seen = load_acquire(&pair.offered);
    }
    __syncthreads();
    // An offer that is announced and not yet taken cannot change under these reads.
    for (int at = threadIdx.x, used = load_relaxed(&pair.seats_used); at < used;
         at += kLaneThreads) {
      const Terms offer = read_terms(pair.offers[at]);
      const bool taken = uint32_t(offer.ticket) == pair.taken[lane][at];
      if (!taken && offer.ticket <= share.offers_seen && offer.key == transfer.tag)
        atomicMin(&oldest, offer.ticket * kMaxTransfers + at);
    }
    __syncthreads();
    if (threadIdx.x != 0 || oldest == ~0ull) return;
    const int at = oldest % kMaxTransfers;
    const Terms offer = read_terms(pair.offers[at]);
    pair.taken[lane][at] = offer.ticket;
    settle_terms(offer, pair.promised[lane]);
    pair.promised[lane] = share.end;
    Terms& answer = window_of(args, transfer.peer).answers[lane][at];
    write_terms(answer, {0, transfer.bytes, share.first, transfer.dtype});
    store_release(&answer.ticket, offer.ticket);
  }

  __device__ void stream() const {
    __shared__ uint64_t until;
    const uint64_t from = share.next;
    if (threadIdx.x == 0) until = reach();
    __syncthreads();
    const uint64_t end = until;
    const int sender = transfer.sending ? args.rank : transfer.peer;
    const int receiver = transfer.sending ? transfer.peer : args.rank;
    uint8_t* const ring = args.link->windows[sender] + args.rings_at +
                          (uint64_t(receiver) * args.lanes + lane) * kRingSlots * args.slot_bytes;
    Pair& theirs = pair_in(window_of(args, transfer.peer), args.rank);
    for (uint64_t step = from; step < end; ++step) {
      const uint64_t at = ((step - share.first) * args.lanes + lane) * piece_bytes();
      uint8_t *slot = ring + step % kRingSlots * args.slot_bytes, *data = transfer.data + at;
      copy(transfer.sending ? slot : data, transfer.sending ? data : slot,
           bytes_within(transfer.bytes, at, piece_bytes()));
      __syncthreads();
      if (threadIdx.x != 0) continue;
      store_release(transfer.sending ? &theirs.filled[lane] : &theirs.drained[lane], step + 1);
      share.next = steps_done() = step + 1;
    }
  }

  // One thread. The seat may be posted to again as soon as every lane has left it.
  __device__ void leave() const {
    const uint64_t ticket = seat.ticket, serial = transfer.serial;
    __threadfence();
    if (atomicSub(&window.seats[index].lanes_left, 1) == 1) {
      atomicSub(&window.unfinished, 1);
      store_release(&args.board->seats[index], 2 * serial);
    }
    store_release(&share.done, ticket);
  }

  __device__ void advance() const {
    const bool was_matched = matched();
    __syncthreads();
    if (!was_matched) match();
    __syncthreads();
    if (!matched()) return;
    stream();
    __syncthreads();
    if (threadIdx.x == 0 && complete()) leave();
  }
};
