"""Streams, graphs and allocators."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks

LENGTH = 10_000
BUSY_CYCLES = 100_000_000


def make_step(me):
    """Return an input, and a function of it that makes blocking and started calls and transfers."""
    x = torch.zeros(LENGTH, device="cuda")

    def step():
        total, gathered, received = x * 2, x.new_zeros(2 * LENGTH), torch.zeros_like(x)
        dist.all_reduce(total)
        work = dist.all_gather_into_tensor(gathered, x, async_op=True)
        shifted = total + 1
        work.wait()
        dist.all_reduce(gathered[::2], async_op=True).wait()
        for work in [dist.isend(x, 1 - me.rank), dist.irecv(received, 1 - me.rank)]:
            work.wait()
        return shifted, gathered, received

    return x, step


def check_step(me, x, step, seed):
    inputs = torch.randn(2, LENGTH, generator=torch.Generator().manual_seed(seed))
    x.copy_(inputs[me.rank])
    gathered = inputs.flatten().clone()
    gathered[::2] *= 2
    expected = (inputs[0] * 2 + inputs[1] * 2 + 1, gathered, inputs[1 - me.rank])
    for actual, wanted in zip(step(), expected, strict=True):
        assert torch.equal(actual.cpu(), wanted), f"seed {seed}"


def replay(me, replays):
    x, step = make_step(me)
    check_step(me, x, step, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay_step():
        graph.replay()
        return outputs

    for seed in range(1, replays + 1):
        check_step(me, x, replay_step, seed)
    check_step(me, x, step, replays + 1)
    dist.barrier()


@on_ranks(gpu=[2])
def test_a_graph_with_waits_equals_eager_mode_for_100_replays(me):
    replay(me, 100)


def start_without_cuda(me):
    dist.barrier()
    dist.barrier(dist.new_group())
    assert not torch.cuda.is_initialized()
    assert not torch._C._cuda_hasPrimaryContext(0)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    replay(me, 3)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.gpu
def test_barriers_make_no_context_and_expandable_segments_work():
    run_ranks(start_without_cuda, 2, "cuda")


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
@on_ranks(gpu=[2])
def test_calls_follow_the_current_stream(me, how):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.zeros(LENGTH, device="cuda")
    # Loading a kernel can wait for all streams, which would hide a missing dependency.
    x.fill_(0).clone()
    dist.all_reduce(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(me.rank + 1)
        work = dist.all_reduce(x, async_op=how != "blocking")
    with torch.cuda.stream(producer if how == "blocking" else consumer):
        if how == "wait":
            work.wait()
        elif how == "future":
            work.get_future().wait()
        assert set(x.clone().tolist()) == {3}
    torch.cuda.synchronize()


@on_ranks(gpu=[2])
def test_a_started_call_blocks_neither_the_host_nor_the_stream(me):
    x, y = torch.ones(LENGTH, device="cuda"), torch.zeros(1, device="cuda")
    dist.all_reduce(x)
    y.add_(1).item()
    if me.rank == 1:
        me.await_event("overlapped")
    work = dist.all_reduce(x, async_op=True)
    assert y.add_(1).item() == 2
    work.wait()
    me.announce("overlapped")
    assert set(x.tolist()) == {4}
