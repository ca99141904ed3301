"""Tensors that need a copy keep their place in the group's order, as contiguous ones do."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

VIEWS = {"flat": lambda x: x, "strided": lambda x: x.t()}


def start_all_reduce(me, x, fate="kept"):
    """Rank 1 is late, so that rank 0 makes its next call while this one is unfinished."""
    dist.all_reduce(torch.ones(1, device=me.device))
    time.sleep(0.05 * me.rank)
    work = dist.all_reduce(x, async_op=True)
    if fate == "future":
        return work, work.get_future()
    return work if fate == "kept" else None


@pytest.mark.parametrize("fate", ["kept", "future", "dropped"])
@pytest.mark.parametrize("second", VIEWS)
@pytest.mark.parametrize("first", VIEWS)
@on_ranks(2)
def test_a_call_reads_what_a_started_one_writes(me, first, second, fate):
    values = torch.arange(16.0, device=me.device).view(4, 4)
    x = values.clone()
    started = start_all_reduce(me, VIEWS[first](x), fate)
    dist.all_reduce(VIEWS[second](x), async_op=True).wait()
    assert x.equal(4 * values)
    if fate == "kept":
        started.wait()
        assert x.equal(4 * values)


@on_ranks(2)
def test_a_blocking_call_reads_a_column_of_a_started_one(me):
    x, gathered = torch.ones(4, 4, device=me.device), torch.zeros(6, device=me.device)
    work = start_all_reduce(me, x)
    dist.all_gather_into_tensor(gathered, x[1:, 3])
    work.wait()
    assert gathered.tolist() == [2] * 6


LATER_CALLS = {
    "barrier": lambda y: dist.barrier(),
    "started barrier": lambda y: dist.barrier(async_op=True).wait(),
    "blocking": lambda y: dist.all_reduce(y),
    "started": lambda y: dist.all_reduce(y, async_op=True).wait(),
    "future": lambda y: dist.all_reduce(y, async_op=True).get_future().wait(),
}


@pytest.mark.parametrize("later", LATER_CALLS)
@on_ranks(2)
def test_an_output_is_written_once_a_later_call_has_finished(me, later):
    x = torch.ones(4, 4, device=me.device).t()
    work = start_all_reduce(me, x)
    LATER_CALLS[later](torch.ones(1, device=me.device))
    assert x.unique().tolist() == [2]
    x.fill_(7)
    work.wait()
    assert x.unique().tolist() == [7]


@on_ranks(2, gpu=[])
def test_calls_on_other_memory_do_not_wait(me):
    halves = torch.ones(2, 4, 4)
    if me.rank == 1:
        me.await_event("started both halves")
    works = [dist.all_reduce(half.t(), async_op=True) for half in halves]
    me.announce("started both halves")
    for work in works:
        work.wait()
    assert halves.unique().tolist() == [2]


@on_ranks(2, gpu=[])
def test_two_started_sums_of_a_sparse_tensor(me):
    x = torch.eye(2)[me.rank].to_sparse()
    for work in (start_all_reduce(me, x), dist.all_reduce(x, async_op=True)):
        work.wait()
    assert x.to_dense().tolist() == [2, 2]
