"""Runs an expert-parallel MoE layer on several ranks, checks it against one process, and times it.

python examples/moe_layer.py [--ranks 4] [--device cpu]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from expert_parallel import TOLERANCE, ParallelExperts, add_device_option, pick_device, swiglu, worst_error
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

import mooncake.pg
from mooncake.bench import gloo_ep
from mooncake.mooncake_ep_buffer import Buffer

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 128, 2048, 64, 32, 4
REPEATS = 21


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def in_one_process(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    sums = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(EXPERTS):
        tokens, choices = torch.where(ids == expert)
        sums[tokens] += weights[tokens, choices, None] * swiglu(x[tokens], gate_up[expert], down[expert])
    return sums


def over_gloo(
    layer: ParallelExperts, gloo: dist.ProcessGroup, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Gloo moves host memory, so GPU tensors go through the host."""
    got = gloo_ep.dispatch(x.cpu(), ids.cpu(), weights.cpu(), EXPERTS, gloo)
    rows = got.rows.to(x.device).split(got.counts.tolist())
    results = torch.cat(list(map(swiglu, rows, layer.gate_up, layer.down)))
    return gloo_ep.combine(results.cpu(), got, gloo).to(x.device)


def median_ms(run: Callable[[], Tensor]) -> float:
    """Return the slowest rank's median."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        result = run()
        if result.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    slowest = result.new_tensor(1000 * statistics.median(seconds), dtype=torch.float32)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def run_rank(rank: int, size: int, device_type: str, store: str) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    torch.set_default_device(pick_device(device_type, rank))
    dist.init_process_group(mooncake.pg.BACKENDS[device_type], store, rank=rank, world_size=size)
    gloo = dist.new_group(backend="gloo")
    assert dist.group.WORLD is not None and isinstance(gloo, dist.ProcessGroup)

    say(f"Making {EXPERTS} experts. Each rank has {TOKENS} tokens of {HIDDEN} channels, with top-{TOP_K}")
    torch.manual_seed(0)
    gate_up = (torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5).bfloat16()
    down = (torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5).bfloat16()
    router = torch.randn(HIDDEN, EXPERTS) / HIDDEN**0.5
    layer = ParallelExperts(Buffer(dist.group.WORLD), TOKENS, gate_up, down)
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN).bfloat16()
    weights, ids = (x.float() @ router).softmax(1).topk(TOP_K)
    expected = in_one_process(x, ids, weights, gate_up, down)
    torch.set_default_device(None)

    say("Checking the layer against one process, and timing it with the experts' own work")
    times = []
    runs: dict[str, Callable[[], Tensor]] = {
        "mooncake": lambda: layer(x, ids, weights),
        "Gloo": lambda: over_gloo(layer, gloo, x, ids, weights),
    }
    for name, run in runs.items():
        error = worst_error(run(), expected)
        if not error <= TOLERANCE:
            sys.exit(f"{name} differs from one process: error {error:.4f}, limit {TOLERANCE:.4f}")
        times.append(median_ms(run))
        say(f"  {name:<8} {times[-1]:8.2f} ms   matches (error {error:.4f}, limit {TOLERANCE:.4f})")
    say(f"Over Gloo's all_to_all_single the layer takes {times[1] / times[0]:.1f} times as long")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=4)
    add_device_option(parser)
    options = parser.parse_args()
    print(f"Starting {options.ranks} ranks on {options.device}", flush=True)
    if options.device == "cuda" and options.ranks > torch.cuda.device_count():
        print("Ranks share GPUs. Without CUDA MPS they take turns there, which costs milliseconds a call")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        arguments = (options.ranks, options.device, f"file://{folder}/store")
        # This process has not touched CUDA or mooncake, so it can fork.
        start_processes(run_rank, arguments, options.ranks, start_method="fork")
