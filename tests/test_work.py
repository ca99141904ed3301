"""Work objects, futures and the profiler."""

import gc
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, wait_until
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode


@on_ranks(2)
def test_work_is_unfinished_until_the_peer_calls(me):
    x = torch.ones(4, device=me.device)
    dist.all_reduce(x)
    event = f"looked at unfinished work on {me.device}"
    if me.rank == 1:
        me.await_event(event)
    work = dist.all_reduce(x, async_op=True)
    if me.rank == 0:
        assert not work.is_completed()
        with pytest.raises(dist.DistBackendError, match="timeout of 50ms"):
            work.wait(timedelta(milliseconds=50))
        me.announce(event)
    assert work.wait(timedelta(seconds=60))
    assert work.is_completed()
    assert [result.data_ptr() for result in work.result()] == [x.data_ptr()]
    assert x.tolist() == [4] * 4


@on_ranks(2, 3)
def test_started_and_blocking_calls_keep_their_order(me):
    tensors = [torch.full((i + 1,), float(i), device=me.device) for i in range(20)]
    works = [dist.all_reduce(x, async_op=(i + me.rank) % 3 != 0) for i, x in enumerate(tensors)]
    for work in filter(None, reversed(works)):
        work.wait()
    assert [x.tolist() for x in tensors] == [[i * me.size] * (i + 1) for i in range(20)]


@on_ranks(2)
def test_futures_give_the_outputs(me):
    x = torch.ones(3, 2, device=me.device).t()
    future = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] * 10)
    assert future.wait().tolist() == [[20] * 3] * 2

    outputs = [torch.zeros(1, device=me.device) for _ in range(2)]
    work = dist.all_gather(outputs, torch.full((1,), me.rank + 1.0, device=me.device), async_op=True)
    work.wait()
    assert [output.item() for output in work.get_future().wait()] == [1, 2]


@on_ranks(2, gpu=[])
def test_a_future_carries_its_error(me):
    future = dist.all_reduce(torch.ones(1 + me.rank), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="mismatched calls"):
        future.wait()


@on_ranks(2, gpu=[])
def test_a_callback_may_wait_for_another_collective(me):
    def again(done):
        threads.append(threading.current_thread())
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    threads = []
    if me.rank == 1:
        me.await_event("callback added")
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
    me.announce("callback added")
    assert future.wait().tolist() == [4, 4]
    assert me.rank == 1 or threads[0] is not threading.main_thread()


@on_ranks(2)
def test_dropped_work_keeps_its_tensors_until_it_finishes(me):
    length, event = 1 << 20, f"dropped work on {me.device}"
    gathered = torch.zeros(2 * length, device=me.device)
    dist.all_reduce(gathered[:1], async_op=True).get_future().wait()
    x = torch.full((length,), me.rank + 1.0, device=me.device)
    if me.rank == 0:
        storage = StorageWeakRef(x.untyped_storage())
        dist.all_gather_into_tensor(gathered, x, async_op=True)
        del x
        gc.collect()
        # These would get its memory, had it been freed.
        others = [torch.full((length,), -1.0, device=me.device) for _ in range(4)]
        me.announce(event)
        dist.barrier()
        wait_until(storage.expired, "the input to be freed")
        del others
    else:
        me.await_event(event)
        dist.all_gather_into_tensor(gathered, x)
        dist.barrier()
    assert torch.equal(gathered.cpu(), torch.tensor([1.0, 2.0]).repeat_interleave(length))


@on_ranks(2)
def test_the_profiler_names_each_call(me):
    x = torch.ones(2, 3, device=me.device)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        (dist.send if me.rank == 0 else dist.recv)(x, 1 - me.rank)
    ours = [(e.name, e.input_shapes) for e in profile.function_events if e.name.startswith(f"{me.backend}:")]
    calls = ["all_reduce", "broadcast", "send" if me.rank == 0 else "recv"]
    assert ours == [(f"{me.backend}:{call}", [[2, 3]]) for call in calls]


@on_ranks(2)
def test_dispatch_modes_see_an_all_reduce(me):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    x = torch.ones(2, device=me.device)
    with Recorder():
        dist.all_reduce(x)
    assert "c10d.allreduce_.default" in seen
    assert x.tolist() == [2, 2]
