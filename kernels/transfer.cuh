// One lane's part in sends and receives. A sender offers its tag. Each lane of the receiver matches
// the offer, promises it the next steps of its ring from that sender, and answers. Then the
// sender's lane fills those steps and the receiver's drains them. Lanes never wait for each other.
//
// A rank writes only its own window and reads its peers'. So the kernels of an evicted rank, which
// run on even while its process is stopped, can overwrite nothing.
#pragma once

#include "move.cuh"
#include "ptx.cuh"

// The block's copy of TransferState.window.
static __shared__ TransferWindow own;

__device__ __forceinline__ Offers& offers_in(uint8_t* window, int reader) {
  return reinterpret_cast<Offers*>(window)[reader];
}

__device__ __forceinline__ RingEnd& end_in(uint8_t* window, int reader) {
  return reinterpret_cast<RingEnd*>(window + own.ends_at)[reader * own.lanes + blockIdx.x];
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

// The whole block forgets what an earlier incarnation was told.
__device__ __forceinline__ void clear_terms(Terms (&terms)[kMaxTransfers]) {
  for (int at = threadIdx.x; at < kMaxTransfers; at += kLaneThreads)
    store_relaxed(&terms[at].ticket, 0);
  __syncthreads();
}

// One thread tells the host.
static __device__ void report(const TransferArgs& args, int kind, const Transfer& transfer,
                              const Terms& other = {}) {
  const uint64_t index = atomicAdd(reinterpret_cast<unsigned long long*>(&args.state->mishaps), 1);
  Mishap& mishap = args.mishaps[index % kMaxMishaps];
  mishap.serial = transfer.serial, mishap.peer_name = transfer.peer_name;
  mishap.bytes = transfer.bytes, mishap.peer_bytes = other.bytes;
  mishap.dtype = transfer.dtype, mishap.peer_dtype = other.dtype;
  mishap.peer = transfer.peer, mishap.kind = kind, mishap.sending = transfer.sending;
  store_release(&mishap.number, index + 1);
}

__device__ __forceinline__ void fail_all(const TransferArgs& args, int kind,
                                         const Transfer& transfer) {
  if (atomicCAS(&args.state->broken, 0, 1) != 0) return;
  // The host must find this before the failures that follow from it.
  report(args, kind, transfer);
  store_relaxed(&args.state->broken, 2);
}

__device__ __forceinline__ bool all_fail(const TransferState& state) {
  return load_relaxed(&state.broken) == 2;
}

enum Action : uint16_t { kWait, kConnect, kAdvance, kGiveUp };

// One unfinished seat. The functions from connect() on are called by the whole block.
struct Mover {
  const TransferArgs& args;
  TransferState& state;
  const int index, lane;
  Seat& seat;
  Share& share;
  const Transfer& transfer;
  RingEnd& end;

  __device__ Mover(const TransferArgs& args, int index)
      : args(args),
        state(*args.state),
        index(index),
        lane(blockIdx.x),
        seat(state.seats[index]),
        share(state.shares[lane][index]),
        transfer(seat.transfer),
        end(end_in(own.memory, transfer.peer)) {}

  __device__ const RingEnd& their_end() const { return end_in(end.window, args.rank); }
  __device__ const Offers& their_offers() const { return offers_in(end.window, args.rank); }
  __device__ const PeerRoute& route() const { return args.board->routes[transfer.peer]; }
  __device__ bool matched() const { return share.matched == seat.ticket; }

  // Null until the host has mapped it.
  __device__ uint8_t* their_window() const {
    const uint64_t name = load_acquire(&route().name), window = load_acquire(&route().window);
    const bool theirs = name == transfer.peer_name && load_relaxed(&route().name) == name;
    return reinterpret_cast<uint8_t*>(theirs ? window : 0);
  }

  __device__ bool awaited_by_peer() const {
    return load_acquire(&their_end().reader) == own.own_name;
  }

  // Pieces are dealt to the lanes in turn, and are small enough to give each of them some.
  __device__ uint32_t piece_bytes() const {
    constexpr uint64_t kUnit = kSpanBytes;
    return min((transfer.bytes / (kUnit * own.lanes) + 1) * kUnit, uint64_t(own.slot_bytes));
  }

  __device__ uint64_t steps() const {
    const uint64_t pieces = (transfer.bytes + piece_bytes() - 1) / piece_bytes();
    return (pieces + own.lanes - 1 - lane) / own.lanes;
  }

  __device__ uint64_t& steps_done() const { return transfer.sending ? end.filled : end.drained; }

  // How far the ring lets the share go now. Shares use the ring in the order of their answers.
  __device__ uint64_t reach() const {
    const uint64_t done = steps_done();
    const uint64_t allowed = transfer.sending ? load_acquire(&their_end().drained) + kRingSlots
                                              : load_acquire(&their_end().filled);
    return done == share.next ? min(allowed, share.end) : share.next;
  }

  __device__ bool complete() const {
    return share.next == share.end && (!transfer.sending || share.first == share.end ||
                                       load_acquire(&their_end().drained) >= share.end);
  }

  __device__ bool can_advance() const {
    if (matched()) return share.next == share.end ? complete() : reach() > share.next;
    if (transfer.sending) return load_acquire(&their_end().answers[index].ticket) == seat.ticket;
    return state.shares[lane][seat.after].matched >= seat.after_ticket &&
           load_relaxed(&their_offers().offered) != share.offers_seen;
  }

  // Only a `thorough` look reads the host's memory, which takes microseconds.
  __device__ Action next_action(bool thorough) const {
    const uint64_t name = transfer.peer_name;
    if (!name || end.reader > name || (thorough && all_fail(state))) return kGiveUp;
    // What the peer wrote before it left still counts, so ask first and read after.
    const bool ended = thorough && load_acquire(&route().name) != name;
    if (end.reader == name && end.connected) {
      if (can_advance()) return kAdvance;
    } else if (end.reader == name ? awaited_by_peer() : their_window() != nullptr) {
      return kConnect;
    }
    return ended ? kGiveUp : kWait;
  }

  // Empties this end for the peer's incarnation, and then looks whether the peer has done the same.
  __device__ void connect() const {
    __shared__ uint8_t* window;
    if (threadIdx.x == 0) window = end.reader < transfer.peer_name ? their_window() : nullptr;
    __syncthreads();
    if (window) clear_terms(end.answers);
    if (threadIdx.x != 0) return;
    if (window) {
      end.filled = end.drained = end.promised = end.connected = 0;
      end.window = window;
      store_release(&end.reader, transfer.peer_name);
    }
    if (end.reader == transfer.peer_name && !end.connected) end.connected = awaited_by_peer();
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
    if (!fits && lane == 0 && transfer.dtype != kRefusedDtype)
      report(args, kMishapDiffers, transfer, other);
  }

  __device__ void match() const {
    if (transfer.sending) {
      if (threadIdx.x == 0) {
        const Terms answer = read_terms(their_end().answers[index]);
        settle_terms(answer, answer.key);
      }
      return;
    }
    const Offers& offers = their_offers();
    __shared__ unsigned long long oldest;
    if (threadIdx.x == 0) {
      oldest = ~0ull;
      share.offers_seen = load_acquire(&offers.offered);
    }
    __syncthreads();
    // An offer that is announced and not yet taken cannot change under these reads.
    for (int at = threadIdx.x, used = load_relaxed(&offers.seats_used); at < used;
         at += kLaneThreads) {
      const Terms offer = read_terms(offers.seats[at]);
      const bool taken = offer.ticket == end.answers[at].ticket;
      if (!taken && offer.ticket <= share.offers_seen && offer.key == transfer.tag)
        atomicMin(&oldest, offer.ticket * kMaxTransfers + at);
    }
    __syncthreads();
    if (threadIdx.x != 0 || oldest == ~0ull) return;
    const int at = oldest % kMaxTransfers;
    const Terms offer = read_terms(offers.seats[at]);
    settle_terms(offer, end.promised);
    end.promised = share.end;
    write_terms(end.answers[at], {0, transfer.bytes, share.first, transfer.dtype});
    store_release(&end.answers[at].ticket, offer.ticket);
  }

  __device__ void stream() const {
    __shared__ uint64_t until;
    const uint64_t from = share.next;
    if (threadIdx.x == 0) until = reach();
    __syncthreads();
    const uint64_t last = until;
    const int receiver = transfer.sending ? transfer.peer : args.rank;
    uint8_t* const ring = (transfer.sending ? own.memory : end.window) + own.rings_at +
                          (uint64_t(receiver) * own.lanes + lane) * kRingSlots * own.slot_bytes;
    for (uint64_t step = from; step < last; ++step) {
      const uint64_t at = ((step - share.first) * own.lanes + lane) * piece_bytes();
      uint8_t *slot = ring + step % kRingSlots * own.slot_bytes, *data = transfer.data + at;
      copy(transfer.sending ? slot : data, transfer.sending ? data : slot,
           bytes_within(transfer.bytes, at, piece_bytes()));
      __syncthreads();
      if (threadIdx.x != 0) continue;
      store_release(&steps_done(), step + 1);
      share.next = step + 1;
    }
  }

  // One thread. The seat may be posted to again as soon as every lane has left it.
  __device__ void leave() const {
    const uint64_t ticket = seat.ticket, serial = transfer.serial;
    __threadfence();
    if (atomicSub(&seat.lanes_left, 1) == 1) {
      atomicSub(&state.unfinished, 1);
      store_release(&args.board->seats[index], 2 * serial);
    }
    store_release(&share.done, ticket);
  }

  // One thread.
  __device__ void give_up() const {
    share.matched = seat.ticket;
    share.offers_seen = 0;
    if (atomicExch(&seat.lost, 1) == 0 && transfer.dtype != kRefusedDtype)
      report(args, kMishapLost, transfer);
    leave();
  }

  __device__ void advance() const {
    // Another seat may just have connected the end to the peer's next incarnation.
    const bool was_matched = matched(), replaced = end.reader != transfer.peer_name;
    __syncthreads();
    if (replaced) return;
    if (!was_matched) match();
    __syncthreads();
    if (!matched()) return;
    stream();
    __syncthreads();
    if (threadIdx.x == 0 && complete()) leave();
  }

  __device__ void take(Action action) const {
    if (action == kAdvance) return advance();
    if (action == kConnect) connect();
    if (action == kGiveUp && threadIdx.x == 0) give_up();
    __syncthreads();
  }
};
