"""Sends and receives."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, wait_until
from tensors import LAYOUTS, Guarded, assert_same_bits, draw


@on_ranks(2)
def test_sizes_and_layouts(me):
    for columns in (0, 1, (32 << 10) - 1, 32 << 10, (32 << 10) + 1, 300_000):
        for layout in LAYOUTS:
            sent, stale = (draw((1, columns), torch.uint8, seed) for seed in range(2))
            x = Guarded(sent if me.rank == 0 else stale, layout, me.device)
            if me.rank == 0:
                dist.send(x.view, 1)
            else:
                assert dist.recv(x.view, 0) == 0
            x.assert_holds(sent)


@on_ranks(2)
def test_tags_are_received_out_of_order(me):
    tags = [5, 7, 5, 0]
    tensors = [torch.full((20_000,), float(i) if me.rank == 0 else -1.0, device=me.device) for i in range(4)]
    if me.rank == 0:
        for work in [dist.isend(x, 1, tag=tag) for x, tag in zip(tensors, tags, strict=True)]:
            work.wait()
    else:
        for i in (3, 1, 0, 2):
            dist.recv(tensors[i], 0, tag=tags[i])
    assert [set(x.tolist()) for x in tensors] == [{0}, {1}, {2}, {3}]


@on_ranks(4, gpu=[])
def test_receive_from_any_source(me):
    x = torch.tensor([me.rank])
    if me.rank == 0:
        assert {(dist.recv(x), x.item()) for _ in range(3)} == {(1, 1), (2, 2), (3, 3)}
    else:
        dist.send(x, 0)


@on_ranks(2)
def test_both_sides_send_64_mib_first(me):
    values = torch.arange(16 << 20, dtype=torch.int32, device=me.device)
    sent, received = values + me.rank, torch.zeros_like(values)
    work = dist.isend(sent, 1 - me.rank)
    dist.recv(received, 1 - me.rank)
    work.wait()
    assert torch.equal(received, values + (1 - me.rank))


@on_ranks(2)
def test_polling_completes_without_wait(me):
    sent = draw((300, 300), torch.float32, 1)
    x = Guarded(sent if me.rank == 0 else torch.zeros_like(sent), "transposed", me.device)
    work = dist.isend(x.view, 1) if me.rank == 0 else dist.irecv(x.view, 0)
    wait_until(work.is_completed, "the transfer")
    x.assert_holds(sent)


@on_ranks(2, gpu=[])
def test_a_transfer_progresses_while_its_rank_does_something_else(me):
    sent = draw((1 << 20,), torch.float32, 2)
    if me.rank == 0:
        work = dist.isend(sent, 1)
        me.await_event("received in the background")
        work.wait()
    else:
        x = torch.zeros_like(sent)
        dist.recv(x, 0)
        me.announce("received in the background")
        assert_same_bits(x, sent)


@on_ranks(3, 2, 1)
def test_a_batch_passes_around_a_ring(me):
    before, after = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    sent = draw((100_000,), torch.bfloat16, me.rank).to(me.device)
    received = torch.zeros_like(sent)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
    )
    assert len(works) == 2
    for work in works:
        work.wait()
    assert works[0]._source_rank() == before
    assert_same_bits(received, draw((100_000,), torch.bfloat16, before))
    with pytest.raises(RuntimeError, match="only a finished receive"):
        works[1]._source_rank()


@on_ranks(2)
def test_the_coalescing_manager_waits_for_transfers(me):
    sent, received = (torch.full((50_000,), value, device=me.device) for value in (me.rank, -1))
    with dist._coalescing_manager(device=torch.device(me.device), async_ops=True) as manager:
        dist.irecv(received, 1 - me.rank)
        dist.isend(sent, 1 - me.rank)
    manager.wait()
    assert set(received.tolist()) == {1 - me.rank}
