// Send and receive. Posting a transfer never waits. Data moves in a second kernel, which serves
// every posted transfer until the one that its stream waits for is done. So no transfer depends on
// kernels running side by side, which CUDA does not promise.
#include "transfer.cuh"

// One block. The host runs posts one after another.
extern "C" __global__ void transfer_post(const __grid_constant__ TransferArgs args) {
  TransferWindow& window = window_of(args, args.rank);
  const Transfer& posted = args.transfer;
  __shared__ unsigned long long latest;
  if (threadIdx.x == 0) latest = 0;
  __syncthreads();
  for (int at = threadIdx.x; !posted.sending && at < window.seats_used; at += blockDim.x) {
    const Transfer& earlier = window.seats[at].transfer;
    if (!earlier.sending && earlier.peer == posted.peer && earlier.tag == posted.tag)
      atomicMax(&latest, window.seats[at].ticket * kMaxTransfers + at);
  }
  __syncthreads();
  if (threadIdx.x != 0 || load_relaxed(&args.link->broken)) return;

  Seat& seat = window.seats[args.seat];
  if (load_relaxed(&seat.lanes_left)) return break_link(args.link, kFailedUnjoined, posted.peer);
  const uint64_t ticket = window.tickets + 1, used = max(window.seats_used, args.seat + 1ul);
  store_relaxed(&window.seats_used, used);
  store_relaxed(&seat.ticket, ticket);
  seat.transfer = posted;
  seat.after_ticket = latest / kMaxTransfers;
  seat.after = latest % kMaxTransfers;
  seat.lanes_left = args.lanes;
  atomicAdd(&window.unfinished, 1);
  store_relaxed(&args.board->seats[args.seat], 2 * posted.serial + 1);
  Pair& theirs = pair_in(window_of(args, posted.peer), args.rank);
  if (posted.sending) {
    write_terms(theirs.offers[args.seat], {0, posted.bytes, posted.tag, posted.dtype});
    store_relaxed(&theirs.offers[args.seat].ticket, ticket);
    store_relaxed(&theirs.seats_used, used);
  }
  __threadfence_system();
  store_relaxed(&window.tickets, ticket);
  if (posted.sending) store_relaxed(&theirs.offered, ticket);
}

// Whether this block may end. Blocks in the background end together, or a lane would go unserved.
__device__ bool may_end(const TransferArgs& args, TransferWindow& window) {
  if (load_relaxed(&args.link->broken)) return true;
  if (args.seat < 0) {
    if (load_relaxed(&window.unfinished) == 0)
      store_relaxed(&window.dismissed, args.transfer.serial);
    return load_relaxed(&window.dismissed) == args.transfer.serial;
  }
  const Seat& seat = window.seats[args.seat];
  const uint64_t ticket = load_relaxed(&seat.ticket);
  return load_acquire(&window.shares[blockIdx.x][args.seat].done) >= ticket ||
         load_relaxed(&seat.transfer.serial) != args.transfer.serial;
}

// The posts that the block knows of.
static __shared__ uint64_t tickets_known, seats_known;

__device__ void learn_posts(TransferWindow& window) {
  tickets_known = load_acquire(&window.tickets);
  seats_known = load_relaxed(&window.seats_used);
}

// The last warp looks out for new posts and for the end. The other threads watch the seats.
constexpr int kWatchers = kLaneThreads - kWarpThreads;

template <class Visit>
__device__ void for_own_unfinished_seats(TransferWindow& window, Visit visit) {
  for (int at = threadIdx.x; at < seats_known; at += kWatchers) {
    const uint64_t ticket = load_relaxed(&window.seats[at].ticket);
    if (ticket <= tickets_known && ticket > window.shares[blockIdx.x][at].done) visit(at);
  }
}

// Waits for something to do, and does it. Returns false at the end. Only waits for peers are timed:
// every other wait in this kernel ends when one of those does.
__device__ bool serve(const TransferArgs& args, TransferWindow& window) {
  __shared__ uint16_t ready[kMaxTransfers];
  __shared__ int ready_count;
  __shared__ volatile bool stirred;
  if (threadIdx.x == 0) ready_count = 0, stirred = false;
  __syncthreads();
  bool ending = false, new_posts = false;
  if (threadIdx.x == kWatchers) {
    do {
      new_posts = load_relaxed(&window.tickets) != tickets_known;
      ending = may_end(args, window);
    } while (!ending && !new_posts && !stirred);
    stirred = true;
  } else if (threadIdx.x < kWatchers) {
    int peer = -1;
    for_own_unfinished_seats(window, [&](int at) {
      if (peer < 0 || at == args.seat) peer = window.seats[at].transfer.peer;
    });
    ending = peer >= 0 && !await(args.link, peer, [&] {
               for_own_unfinished_seats(window, [&](int at) {
                 if (Mover(args, window, at).can_advance())
                   ready[atomicAdd(&ready_count, 1)] = at, stirred = true;
               });
               return bool(stirred);
             });
  }
  if (__syncthreads_or(ending)) return false;
  if (new_posts) learn_posts(window);
  for (int i = 0; i < ready_count; ++i) Mover(args, window, ready[i]).advance();
  __syncthreads();
  return true;
}

extern "C" __global__ void __launch_bounds__(kLaneThreads, 3)
    transfer_move(const __grid_constant__ TransferArgs args) {
  TransferWindow& window = window_of(args, args.rank);
  uint32_t* const lock = &window.locks[blockIdx.x];
  bool locked = false;
  if (threadIdx.x == 0) {
    while (!may_end(args, window) && !(locked = atomicExch(lock, 1) == 0)) continue;
    __threadfence();
    learn_posts(window);
  }
  if (!__syncthreads_or(locked)) return;
  while (serve(args, window)) continue;
  if (threadIdx.x != 0) return;
  __threadfence();
  atomicExch(lock, 0);
}
