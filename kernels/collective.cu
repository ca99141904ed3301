// Every collective, as the pipeline that package collective describes. Each block is a lane, which
// moves one piece of every part in each step and waits only for the same lane of its peers.
#include "step.cuh"

__device__ __forceinline__ void fail_mismatched(const CollectiveArgs& args) {
  count_call(args, 1 + hold_rounds());
  if (blockIdx.x != 0 || !await_round(args, 0)) return;
  if (threadIdx.x == 0) report_mismatch(args);
  if (!hold_rounds()) return;
  signal_round(args, 1, false);
  await_round(args, 1);
}

template <class Reduction>
__device__ __forceinline__ void run(const CollectiveArgs& args) {
  using Step = ::Step<Reduction>;
  find_members(args);
  if (lane.broken) return;
  send_header(args);
  const bool relayed = Reduction::kReduces && args.take == kTakeRelayed;
  const bool folded = Reduction::kReduces && !relayed;
  // Step s is staged before round s - 1 is awaited, and held after round s + lag. It is read until
  // the next signal if folded, and else until the one after.
  const int lag = hold_rounds() + relayed, depth = lag + 3 + !folded;
  static_assert(2 + 2 + 4 <= kLaneSlots);
  int steps = 1;
  for (int round = -1;; ++round) {
    const bool signals = round >= 0 && round < steps + lag;
    if (signals) signal_round(args, round, round < steps + relayed);
    if (round == 0) {
      const Verdict verdict = agree(args);
      if (verdict == Verdict::kMismatched) fail_mismatched(args);
      if (verdict != Verdict::kAgreed) return;
      const uint32_t pieces = (lane.longest + (1 << args.piece_shift) - 1) >> args.piece_shift;
      if (pieces > gridDim.x) steps = (pieces + gridDim.x - 1) / gridDim.x;
      count_call(args, steps + lag);
      if (blockIdx.x >= max(pieces, 1u)) return;
    }
    // These two fill the time that the signal is in flight.
    if (!folded && round > lag) Step(args, round - lag - 1, depth).collect();
    if (round + 1 < steps) Step(args, round + 1, depth).stage();
    if (round < 0) continue;
    if (!signals || !await_round(args, round)) return;
    if (relayed ? round < steps : folded && round >= lag)
      Step(args, relayed ? round : round - lag, depth).reduce();
  }
}

#define KERNEL(name, ...)                                                      \
  extern "C" __global__ void __launch_bounds__(kLaneThreads + kWarpThreads, 2) \
      name(const __grid_constant__ CollectiveArgs args) {                      \
    run<__VA_ARGS__>(args);                                                    \
  }
#define SUM_KERNELS(dtype, Element)          \
  KERNEL(sum_##dtype##_2, SumOf<Element, 2>) \
  KERNEL(sum_##dtype##_4, SumOf<Element, 4>) \
  KERNEL(sum_##dtype##_many, SumOf<Element, 8>)

KERNEL(copy_parts, NoReduction)
KERNEL(reduce_any, AnyReduction)
SUM_KERNELS(float16, __half)
SUM_KERNELS(bfloat16, __nv_bfloat16)
SUM_KERNELS(float32, float)

extern "C" __global__ void set_parts(const __grid_constant__ PartsArgs args) {
  args.to[threadIdx.x] = args.parts[threadIdx.x];
}
