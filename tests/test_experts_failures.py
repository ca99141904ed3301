"""Dispatch and combine go on without a rank that is killed or late, and take it back."""

import os
import random
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from experts import Layer, settle
from ranks import run_ranks

import mooncake.pg

pytestmark = pytest.mark.kills


def loses_a_peer(me, backend, options):
    me.init(backend, **({"pg_options": mooncake.pg.MooncakeBackendOptions(me.size)} if options else {}))
    layer = Layer(me)
    buffer = layer.buffer()
    rows, counts, handle, _, _ = layer.dispatch(buffer)
    layer.check_dispatch(rows, counts, handle)
    me.announce(f"dispatched {me.rank}")
    if me.rank == 0:
        for rank in range(me.size):
            me.await_event(f"dispatched {rank}")
        me.die()
    survivors, sums = Layer(me, inactive=(0,)), torch.empty_like(layer.x)

    def combine():
        _, event, _ = layer.combine(buffer, layer.apply_experts(rows), handle, active_ranks=None, out=sums)
        settle(me, event)

    if options:
        combine()
    else:
        with pytest.raises(dist.DistBackendError, match="lost rank 0"):
            combine()
    survivors.check_combine(sums)
    combine()
    strided = torch.ones(me.size, 2, dtype=torch.int32, device=me.device)
    layer.dispatch(buffer, active_ranks=strided[:, 0])
    assert strided.tolist() == [[0, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize(("backend", "options"), [(None, False), (None, True), ("gloo", False)])
def test_without_a_mask_a_loss_raises_once_unless_the_group_has_options(device, backend, options):
    run_ranks(loses_a_peer, 3, device, backend, options, init=False, dying=[0])


def serves_until_a_loss(me, layer, buffer, **options):
    """Return the number of steps, the last of which lost rank 1."""
    steps = 0
    while layer.active.all():
        rows, _, handle, _, _ = layer.dispatch(buffer, **options)
        sums, event, _ = layer.combine(buffer, layer.apply_experts(rows), handle, **options)
        settle(me, event)
        (layer if layer.active.all() else Layer(me, inactive=(1,))).check_combine(sums)
        steps += 1
    assert layer.active.tolist() == [1, 0, 1, 1, 1]
    return steps


def strike_soon(number):
    threading.Timer(random.uniform(0, 0.03), os.kill, (os.getpid(), number)).start()


def is_killed_at_any_instant(me):
    me.init("gloo")
    layer = Layer(me)
    buffer = layer.buffer()
    layer.run(buffer)
    if me.rank == 1:
        strike_soon(signal.SIGKILL)
    steps = serves_until_a_loss(me, layer, buffer)
    buffer.update_ep_member()
    Layer(me, 1, inactive=(1,)).run(buffer)
    return steps


def test_a_buffer_on_gloo_survives_a_kill(device):
    first, _, last = run_ranks(is_killed_at_any_instant, 3, device, init=False, dying=[1])
    assert first == last


def freezes_and_returns(me):
    layer, world = Layer(me), dist.group.WORLD
    buffer = layer.buffer()
    layer.run(buffer)
    pids = [None] * me.size
    dist.all_gather_object(pids, os.getpid())
    if me.rank == 1:
        strike_soon(signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="rank is not active"):
            serves_until_a_loss(me, layer, buffer)
        mooncake.pg.join_group(world)
    else:
        serves_until_a_loss(me, layer, buffer, timeout_us=1_000_000)
        os.kill(pids[1], signal.SIGCONT)
        mooncake.pg.recover_ranks(world, [1])
    buffer.update_ep_member()
    layer.active.fill_(1)
    layer.run(buffer)


def test_timeout_us_evicts_a_frozen_rank_which_may_return(device):
    run_ranks(freezes_and_returns, 3, device)
