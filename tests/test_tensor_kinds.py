"""Tensors whose memory is not simply their values, and modes that change what PyTorch allocates."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from tensors import assert_same_bits, draw


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_conjugated_and_negated_views(me, async_op):
    values = [draw((6,), torch.complex64, rank) for rank in range(2)]

    def finish(work):
        if async_op:
            work.wait()

    x = values[me.rank].to(me.device, copy=True)
    negated = x.conj().imag
    assert negated.is_neg()
    finish(dist.all_reduce(negated if me.rank == 0 else x.imag, async_op=async_op))
    difference = values[1].imag - values[0].imag
    assert_same_bits(x, torch.complex(values[me.rank].real, difference if me.rank == 1 else -difference))

    # torch.distributed's own functions refuse conjugated views before any backend sees them.
    x = values[me.rank].to(me.device, copy=True)
    dist.group.WORLD.broadcast([x.conj() if me.rank == 1 else x]).wait()
    assert_same_bits(x, values[0].conj().resolve_conj() if me.rank == 1 else values[0])


def use_gloo(me):
    x, gathered, gloo = torch.tensor([1 + 2j]).conj().imag, torch.zeros(2), dist.new_group(backend="gloo")
    dist.all_gather_into_tensor(gathered, x, group=gloo)
    assert gathered.tolist() == [-2, -2]
    with pytest.raises(NotImplementedError, match="SparseCPU"):
        dist.broadcast(gathered.to_sparse(), 0, gloo)


def test_other_backends_see_tensors_as_before():
    run_ranks(use_gloo, 2, env={"GLOO_SOCKET_IFNAME": "lo"})


@on_ranks(2)
def test_channels_last_meets_contiguous(me):
    values = [draw((2, 3, 4, 5), torch.float32, rank) for rank in range(2)]
    memory_format = torch.channels_last if me.rank == 0 else torch.contiguous_format
    x = values[me.rank].to(me.device, memory_format=memory_format, copy=True)
    dist.all_reduce(x)
    assert x.is_contiguous(memory_format=memory_format)
    assert_same_bits(x, values[0] + values[1])


@on_ranks(2)
def test_expanded_inputs_and_scalars(me):
    own = torch.tensor(me.rank + 1.0, device=me.device)
    gathered = torch.zeros(6, device=me.device)
    dist.all_gather_into_tensor(gathered, own.expand(3))
    assert gathered.tolist() == [1, 1, 1, 2, 2, 2]
    dist.all_reduce(own)
    assert own.item() == 3


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_inference_tensors_and_parameters(me, async_op):
    with torch.inference_mode():
        inference = torch.ones(3, 2, device=me.device).t()
    parameter = torch.nn.Parameter(torch.ones(3, 2, device=me.device).t())
    for x in (inference, parameter):
        assert not x.is_contiguous()
        work = dist.all_reduce(x, async_op=async_op)
        if async_op:
            work.get_future().wait()
        assert x.tolist() == [[2] * 3] * 2
    assert parameter.is_leaf


def use_unusual_defaults(me):
    torch.set_default_device("cuda" if me.device == "cuda" else "meta")
    torch.set_default_dtype(torch.bfloat16)
    me.init()
    for group in (None, dist.new_group()):
        x = torch.ones(4, 2, device=me.device).t()
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        assert (x.dtype, x.tolist()) == (torch.bfloat16, [[2] * 4] * 2)


def test_default_device_and_dtype_do_not_matter(device):
    run_ranks(use_unusual_defaults, 2, device, init=False)
