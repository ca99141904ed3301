"""What the tests of membership share."""

import dataclasses
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import wait_until

from mooncake import pg

PATIENCE = timedelta(seconds=50)


def playing(me, rank, size):
    """Return the process as another rank, since a joiner is started with the founders."""
    return dataclasses.replace(me, rank=rank, size=size)


def start_roll_call(me, group=None):
    """Start a sum to which each rank adds its own bit."""
    bits = torch.tensor([1 << me.rank], device=me.device)
    return bits, dist.all_reduce(bits, group=group, async_op=True)


def ranks_in(bits):
    return [rank for rank in range(16) if bits.item() >> rank & 1]


def roll_call(me, group=None):
    """Return the global ranks that took part in a call, and the ranks within the group that it lost."""
    bits, work = start_roll_call(me, group)
    work.wait(PATIENCE)
    return ranks_in(bits), lost_by(work)


def lost_by(work):
    hint = pg.get_failed_ranks_hint(work)
    assert (hint.dtype, hint.device.type) == (torch.int32, "cpu")
    assert pg.get_local_success(work) is (not hint.any())
    return hint.nonzero().flatten().tolist()


def mask_of(group=None):
    return pg.get_active_ranks(group or dist.group.WORLD).tolist()


def kill_after_a_call(me, victims, group=None):
    """Return once the victims have been evicted, with no call made since."""
    group = group or dist.group.WORLD
    size = dist.get_world_size(group)
    roll_call(me, group)
    # A rank that dies first could be reported by a peer's unfinished call.
    me.announce(f"{me.rank} is between calls")
    if me.rank in victims:
        for rank in dist.get_process_group_ranks(group):
            me.await_event(f"{rank} is between calls")
        me.die()
    wait_until(lambda: pg.get_num_synced_ranks(group) <= size - len(victims), "the eviction")


def admit(ranks, group=None):
    group = group or dist.group.WORLD
    wait_until(lambda: all(pg.get_peer_state(group, ranks)), f"ranks {ranks} to wait in join_group")
    result = pg.activate_ranks(group, ranks)
    assert (result.status, result.dropped_ranks, result.reject_reason) == (pg.ProposalStatus.Applied, [], "")
    return result


def assert_inactive(me, group=None):
    with pytest.raises(RuntimeError, match=r"invalid state.*rank is not active"):
        roll_call(me, group)


def pass_around(me, ranks):
    """Send to the next of the ranks, and check what the one before has sent."""
    at = ranks.index(me.rank)
    received = torch.full((3,), -1, device=me.device)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.full_like(received, me.rank), ranks[(at + 1) % len(ranks)]),
            dist.P2POp(dist.irecv, received, ranks[at - 1]),
        ]
    )
    for work in works:
        work.wait()
    assert ([lost_by(work) for work in works], received.tolist()) == ([[], []], [ranks[at - 1]] * 3)
