"""Wrong calls: each gets an error that names the cause, writes nothing and strands no peer."""

import re

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tensors import Guarded


def assert_fails(me, call, kind, *patterns):
    """Check that the call gives exactly one error, and that the group works afterwards."""
    errors = []
    # A GPU call may fail after it has returned. The barrier then raises its error, and still takes part.
    for step in (call, dist.barrier):
        try:
            step()
        except Exception as error:
            errors.append(error)
    assert [type(error) for error in errors] == [kind], errors
    for pattern in patterns:
        assert re.search(pattern, str(errors[0])), f"{pattern!r} is not in {errors[0]}"
    x = torch.ones(3, device=me.device)
    dist.all_reduce(x)
    assert x.tolist() == [me.size] * 3


# Each takes a matrix and whether this is the odd rank.
MISMATCHES = {
    "op": (lambda x, odd: dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM), "sum", "max"),
    "dtype": (lambda x, odd: dist.all_reduce(x.view(torch.int32) if odd else x), "float32", "int32"),
    "size": (lambda x, odd: dist.all_reduce(x[:1] if odd else x), "6 elements", "24 elements"),
    "root": (lambda x, odd: dist.broadcast(x, int(odd)), "root 0", "root 1"),
    "call": (lambda x, odd: dist.broadcast(x, 0) if odd else dist.all_reduce(x), "broadcast", "all_reduce"),
    "started": (lambda x, odd: dist.all_reduce(x[odd:], async_op=True).wait(), "18 elements", "24 elements"),
}


@pytest.mark.parametrize("what", MISMATCHES)
@on_ranks(2, 3)
def test_ranks_that_disagree_all_get_an_error(me, what):
    call, *both_sides = MISMATCHES[what]
    for layout in ("contiguous", "stepped"):
        x = Guarded(torch.full((4, 6), me.rank + 1.0), layout, me.device)
        assert_fails(me, lambda x=x: call(x.view, me.rank == 1), dist.DistBackendError, "rank 1", *both_sides)
        x.assert_holds()


def freed(x):
    copy = x.clone()
    copy.untyped_storage().resize_(0)
    return copy


def with_root(root):
    options = dist.BroadcastOptions()
    options.rootRank = root
    return options


# Each takes six floats, on rank 0 of two.
REFUSALS = {
    "dtype": (lambda x: dist.all_reduce(x, dist.ReduceOp.BXOR), "bxor is not defined for dtype float32"),
    "fp8": (lambda x: dist.all_reduce(x.view(torch.float8_e4m3fn)), "float8_e4m3fn"),
    "mixed dtypes": (lambda x: dist.all_gather_into_tensor(x, x[:3].int()), "int32 and float32"),
    "shape": (lambda x: dist.all_gather_into_tensor(x, x[:2].clone()), "shapes do not fit"),
    "list length": (
        lambda x: dist.all_gather(list(x.view(3, 2)), x[:2].clone()),
        "3 entries, but .* 2 ranks",
    ),
    "splits": (lambda x: dist.all_to_all_single(x, x.clone(), [3, 3], [3, 4]), r"\[3 4\] do not add up"),
    "root": (lambda x: dist.group.WORLD.broadcast([x], with_root(7)).wait(), "rank 7"),
    "several tensors": (lambda x: dist.group.WORLD.allreduce([x, x]), "not a list of 2"),
    "expanded": (lambda x: dist.all_reduce(x.expand(2, 6)), "share memory"),
    "layout": (lambda x: dist.broadcast(x.cpu().to_sparse().to(x.device), 0), "layout Sparse"),
    "csr": (lambda x: dist.all_reduce(x.cpu().view(2, 3).to_sparse_csr().to(x.device)), "layout SparseCsr"),
    "freed": (lambda x: dist.all_reduce(freed(x)), "storage has been freed"),
}


@pytest.mark.parametrize("what", REFUSALS)
@on_ranks(2)
def test_wrong_arguments_fail_the_peer_too(me, what):
    call, pattern = REFUSALS[what]
    x = torch.ones(6, device=me.device)
    if me.rank == 0:
        assert_fails(me, lambda: call(x), ValueError, pattern)
    else:
        assert_fails(me, lambda: dist.all_reduce(x), dist.DistBackendError, "rank 0 refused")
    assert x.tolist() == [1] * 6


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_one_wrong_tensor_keeps_a_coalesced_call_in_step(me, async_op):
    tensors = [torch.ones(2, 2, device=me.device) for _ in range(5)]
    tensors[1], tensors[2], tensors[4] = tensors[1].t(), tensors[2].t(), tensors[4].t()
    if me.rank == 0:
        tensors[2] = tensors[2][0].expand(2, 2)

    def call():
        options = dist.distributed_c10d.AllreduceCoalescedOptions()
        options.asyncOp = async_op
        if work := dist.group.WORLD.allreduce_coalesced(tensors, options):
            work.wait()

    kind = ValueError if me.rank == 0 else dist.DistBackendError
    assert_fails(me, call, kind, "share memory|rank 0 refused")
    assert [tensor.unique().tolist() for tensor in tensors] == [[2], [2], [1], [2], [2]]


@on_ranks(gpu=[2])
def test_a_tensor_on_the_wrong_device(me):
    if me.rank == 0:
        assert_fails(me, lambda: dist.all_reduce(torch.ones(3)), ValueError, "device cpu", "cuda:0")
    else:
        x = torch.ones(3, device="cuda")
        assert_fails(me, lambda: dist.all_reduce(x), dist.DistBackendError, "rank 0 refused")
    host = dist.new_group(backend="mooncake-cpu")
    x = torch.ones(3, device="cuda" if me.rank == 0 else "cpu")
    kind = ValueError if me.rank == 0 else dist.DistBackendError
    assert_fails(me, lambda: dist.all_reduce(x, group=host), kind, "device cuda:0")
    dist.destroy_process_group(host)


@on_ranks(1, gpu=[])
def test_the_cuda_backend_refuses_host_tensors(me):
    group = dist.new_group(backend="mooncake")
    dist.barrier(group)
    with pytest.raises(ValueError, match="on device cpu, but the call runs on cuda:0"):
        dist.all_reduce(torch.ones(3), group=group)
    dist.destroy_process_group(group)


@on_ranks(2)
def test_a_send_and_a_receive_that_disagree_both_fail(me):
    x = Guarded(torch.ones(2, 3 + me.rank), "stepped", me.device)
    call = (lambda: dist.send(x.view, 1)) if me.rank == 0 else (lambda: dist.recv(x.view, 0))
    assert_fails(me, call, dist.DistBackendError, "6 elements", "8 elements")
    x.assert_holds()


@on_ranks(2)
def test_a_refused_receive_fails_its_send(me):
    x = torch.ones(3, device=me.device)
    if me.rank == 0:
        assert_fails(me, lambda: dist.send(x, 1), dist.DistBackendError, "rank 1 refused")
    else:
        assert_fails(me, lambda: dist.recv(x[0].expand(3), 0), ValueError, "share memory")


@on_ranks(2)
def test_a_peer_outside_the_group(me):
    x = torch.ones(3, device=me.device)
    assert_fails(me, lambda: dist.group.WORLD.send([x], 5, 0).wait(), ValueError, "rank 5")


@on_ranks(1, gpu=[])
def test_unknown_options_are_refused_by_name(me):
    with pytest.raises(ValueError, match="pg_options of type AllreduceOptions"):
        dist.new_group(pg_options=dist.AllreduceOptions())
