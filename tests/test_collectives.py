"""The results of collectives."""

import cases
import pytest
import torch
import torch.distributed as dist
from cases import COLLECTIVES, Case
from ranks import on_ranks, run_ranks
from tensors import ONLY_MOVED, REDUCIBLE, assert_same_bits, draw, ops_for, reduced

import mooncake.ep
import mooncake.pg


def test_ep_exports_all_of_pg():
    assert mooncake.pg.__all__
    for name in mooncake.pg.__all__:
        assert getattr(mooncake.ep, name) is getattr(mooncake.pg, name)


@on_ranks(2)
def test_backend_has_its_name(me):
    name = {"cpu": "mooncake-cpu", "cuda": "mooncake"}[me.device]
    assert dist.get_backend() == dist.group.WORLD.name() == name
    assert dist.group.WORLD._get_backend(torch.device(me.device)).name() == name
    assert dist.group.WORLD._device_types == [torch.device(me.device)]


@pytest.mark.parametrize("layout", ["contiguous", "stepped", "transposed"])
@on_ranks(2, 1, 3, 5)
def test_every_collective_writes_only_inside_its_outputs(me, layout):
    for collective in COLLECTIVES:
        for async_op in (False, True):
            collective(Case(me.device, layouts=[layout], root=me.size - 1, async_op=async_op))


@on_ranks(2, 1, 3)
def test_zero_elements_keep_ranks_in_step(me):
    for collective in COLLECTIVES:
        collective(Case(me.device, rows=0))
    cases.all_reduce(Case(me.device))


@on_ranks(3, 2, 5)
def test_sizes_around_a_chunk(me):
    for chunk_bytes in (32, 4 << 10, 32 << 10, 64 << 10, 512 << 10):
        for columns in (chunk_bytes - 1, chunk_bytes, chunk_bytes + 1):
            for collective in (cases.all_reduce, cases.all_to_all_even):
                collective(Case(me.device, torch.uint8, rows=1, columns=columns))


@on_ranks(2, 3)
def test_every_reduction_of_every_dtype(me):
    for dtype in REDUCIBLE:
        for op in ops_for(dtype):
            cases.all_reduce(Case(me.device, dtype, op=op, columns=37))


@on_ranks(2)
def test_any_dtype_moves(me):
    for dtype in REDUCIBLE + ONLY_MOVED:
        for layout in ("offset", "stepped"):
            cases.all_to_all_uneven(Case(me.device, dtype, layouts=[layout]))


@on_ranks(2, 3)
def test_nan_propagates_through_min_and_max(me):
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        x = torch.ones(me.size + 1)
        x[me.rank] = torch.nan
        x = x.to(me.device)
        dist.all_reduce(x, op)
        assert x.cpu().isnan().tolist() == [True] * me.size + [False]


@on_ranks(2, 3)
def test_premul_sum_takes_numbers_and_tensors(me):
    terms = [draw((100,), torch.float32, rank) for rank in range(me.size)]
    expected = reduced([term * (rank + 0.5) for rank, term in enumerate(terms)], "SUM")
    for factor in (me.rank + 0.5, torch.tensor([me.rank + 0.5], device=me.device)):
        x = terms[me.rank].to(me.device, copy=True)
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        assert_same_bits(x, expected)


@on_ranks(2, 3)
def test_gather_and_scatter_in_place(me):
    whole = torch.zeros(me.size, 4, device=me.device)
    whole[me.rank] = me.rank + 1
    dist.all_gather_into_tensor(whole, whole[me.rank])
    assert whole.tolist() == [[rank + 1] * 4 for rank in range(me.size)]
    dist.reduce_scatter_tensor(whole[me.rank], whole.flatten())
    assert whole[me.rank].tolist() == [me.size * (me.rank + 1)] * 4


@on_ranks(2, 3)
def test_object_collectives(me):
    values = [{"rank": rank, "text": "x" * 1000 * rank} for rank in range(me.size)]
    gathered = [None] * me.size
    dist.all_gather_object(gathered, values[me.rank])
    assert gathered == values
    shared = [values[me.rank]]
    dist.broadcast_object_list(shared, src=1)
    assert shared == [values[1]]
    dist.scatter_object_list(shared, values if me.rank == 0 else None, src=0)
    assert shared == [values[me.rank]]
    gathered = [None] * me.size if me.rank == 1 else None
    dist.gather_object(values[me.rank], gathered, dst=1)
    assert gathered == (values if me.rank == 1 else None)


@on_ranks(1, 3, gpu=[])
def test_sparse_all_reduce(me):
    def sparse(rank):
        # Rank 1 has no entries, and the others repeat some.
        count = 0 if rank == 1 else 30
        indices = draw((2, count), torch.uint8, rank).long() % 4
        values = draw((count, 3), torch.int32, rank).double()
        return torch.sparse_coo_tensor(indices, values, (4, 5, 3), check_invariants=True)

    expected = sum(sparse(rank).to_dense() for rank in range(me.size))
    blocking, started = sparse(me.rank), sparse(me.rank)
    dist.all_reduce(blocking)
    result = dist.all_reduce(started, async_op=True).get_future().wait()[0]
    for x in (blocking, started, result):
        assert x.is_coalesced()
        assert_same_bits(x.to_dense(), expected)


@pytest.mark.parametrize("async_ops", [False, True])
@pytest.mark.parametrize("names_device", [False, True])
@on_ranks(2)
def test_coalescing_manager(me, async_ops, names_device):
    def coalesce(call, *argument_lists):
        device = torch.device(me.device) if names_device else None
        with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
            for arguments in zip(*argument_lists, strict=True):
                call(*arguments)
        manager.wait()

    parts = [torch.full((length,), me.rank + 1.0, device=me.device) for length in (1, 2)]
    wholes = [torch.zeros(2 * length, device=me.device) for length in (1, 2)]
    coalesce(dist.all_gather_into_tensor, wholes, parts)
    assert [whole.tolist() for whole in wholes] == [[1, 2], [1, 1, 2, 2]]
    coalesce(dist.all_reduce, wholes)
    assert [whole.tolist() for whole in wholes] == [[2, 4], [2, 2, 4, 4]]
    coalesce(dist.reduce_scatter_tensor, parts, wholes)
    assert [part.tolist() for part in parts] == [[4 * (me.rank + 1)] * length for length in (1, 2)]


def reduce_past_two_gibibytes(me):
    # A prime period shows any piece that lands at an offset cut to 31 or 32 bits.
    length, period = 2**31 + 17, torch.arange(251, dtype=torch.uint8, device=me.device)
    block = period.repeat(1 << 16)
    x = torch.empty(length, dtype=torch.uint8, device=me.device)
    for piece in x.split(len(block)):
        torch.add(block[: len(piece)], me.rank, out=piece)
    dist.all_reduce(x)
    if me.device == "cpu" and me.rank == 0:
        dist.send(x, 1)
    elif me.device == "cpu":
        dist.recv(x.zero_(), 0)
    expected = block * 2 + 1
    assert all(torch.equal(piece, expected[: len(piece)]) for piece in x.split(len(block)))


def test_more_than_two_gibibytes(device):
    run_ranks(reduce_past_two_gibibytes, 2, device)
