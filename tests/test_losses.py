"""What the survivors of a death get, with and without options."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from members import (
    PATIENCE,
    kill_after_a_call,
    lost_by,
    mask_of,
    pass_around,
    ranks_in,
    roll_call,
    start_roll_call,
)
from ranks import run_ranks
from tensors import Guarded

from mooncake import pg

pytestmark = pytest.mark.kills

Sync = pg.SyncAfterFailureStatus


def raising(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


def lose_without_options(me, victim):
    survivors = [rank for rank in range(3) if rank != victim]
    kill_after_a_call(me, [victim])
    assert (mask_of(), dist.get_world_size()) == ([1, 1, 1], 3)
    bits, work = start_roll_call(me)
    assert lost_by(work) == [victim]
    with raising(f"lost rank {victim}: its process ended"):
        work.wait(PATIENCE)
    assert ranks_in(bits) == survivors
    assert (mask_of(), dist.get_world_size()) == ([rank != victim for rank in range(3)], survivors[-1] + 1)
    assert roll_call(me) == (survivors, [])
    with raising(f"lost rank {victim}"):
        dist.group.WORLD.recv([bits], victim, 0).wait(PATIENCE)
    pass_around(me, survivors)


@pytest.mark.parametrize("victim", [0, 2])
def test_without_options_a_loss_raises_once_on_every_survivor(device, victim):
    run_ranks(lose_without_options, 3, device, victim, dying=[victim])


def lose_in_each_mode(me):
    me.init()
    own = torch.full((4,), 7, dtype=torch.int32, device=me.device)
    automatic = dist.new_group(pg_options=pg.MooncakeBackendOptions(own, False, 4))
    manual = dist.new_group(pg_options=pg.MooncakeBackendOptions(4, False, True, False))
    keeping = dist.new_group(pg_options=pg.MooncakeBackendOptions(4, False, False, False))
    assert pg.get_active_ranks(automatic) is own
    live, epoch = pg.get_active_ranks(manual), pg.get_current_epoch(automatic)
    for group in (automatic, manual, keeping):
        assert roll_call(me, group) == ([0, 1, 2], [])
    kill_after_a_call(me, [2])
    assert pg.get_current_epoch(automatic) > epoch
    assert pg.get_peer_state(automatic, [0, 1, 2, 3]) == [True, True, False, False]

    assert own.tolist() == [1, 1, 1, 0]
    assert roll_call(me, automatic) == ([0, 1], [2])
    assert (own.tolist(), dist.get_world_size(automatic)) == ([1, 1, 0, 0], 2)
    assert roll_call(me, automatic) == ([0, 1], [])
    assert pg.sync_after_failure(automatic) == pg.SyncAfterFailureResponse(Sync.NoPending, "")

    assert roll_call(me, manual) == ([0, 1], [2])
    assert (live.tolist(), dist.get_world_size(manual)) == ([1, 1, 1, 0], 3)
    assert pg.sync_after_failure(manual).status == Sync.Reconciled
    assert (live.tolist(), dist.get_world_size(manual)) == ([1, 1, 0, 0], 2)
    assert pg.sync_after_failure(manual).status == Sync.NoPending
    assert roll_call(me, manual) == ([0, 1], [])

    for _ in range(3):
        assert roll_call(me, keeping) == ([0, 1], [2])
        assert pg.sync_after_failure(keeping).status == Sync.NoPending
        assert (mask_of(keeping), dist.get_world_size(keeping)) == ([1, 1, 1, 0], 3)
    dist.barrier(automatic)
    assert pg.deactivate_ranks(keeping, [2]).status == pg.ProposalStatus.Applied
    assert (mask_of(keeping), dist.get_world_size(keeping)) == ([1, 1, 0, 0], 2)
    assert roll_call(me, keeping) == ([0, 1], [])


def test_the_three_failure_modes(device):
    run_ranks(lose_in_each_mode, 3, device, init=False, dying=[2])


def lose_under_flags(me, raises, masks):
    kill_after_a_call(me, [1])
    with raising("lost rank 1") if raises else contextlib.nullcontext():
        dist.barrier()
    assert mask_of() == masks[0]
    pg.sync_after_failure(dist.group.WORLD)
    assert mask_of() == masks[1]


@pytest.mark.parametrize(
    ("deactivate", "sync", "raises", "masks"),
    [
        ("1", "", False, ([1, 0], [1, 0])),
        (" True", "0", False, ([1, 1], [1, 0])),
        ("0", "", True, ([1, 1], [1, 1])),
        ("", "off", True, ([1, 1], [1, 0])),
    ],
)
def test_the_environment_sets_the_flags_without_options(deactivate, sync, raises, masks):
    env = {"MOONCAKE_PG_AUTO_DEACTIVATE_ON_FAILURE": deactivate, "MOONCAKE_PG_AUTO_SYNC_ON_FAILURE": sync}
    run_ranks(lose_under_flags, 2, "cpu", raises, masks, env=env, dying=[1])


def finish(me, work, group):
    if work:
        work.wait(PATIENCE)
    elif me.device == "cuda":
        dist.barrier(group)


# Each takes a matrix with a row for each of four slots, and returns what that must then hold, given
# that rank 1 is dead and that slot 3 was never active. Rank r's row, or whole matrix, holds r + 1.
def gathered(me, matrix, **options):
    row = torch.full((2,), me.rank + 1.0, device=me.device)
    return [1, 0, 3, me.rank + 1], dist.all_gather_into_tensor(matrix.view, row, **options)


def gathered_in_a_list(me, matrix, **options):
    row = torch.full((2,), me.rank + 1.0, device=me.device)
    return [1, 0, 3, me.rank + 1], dist.all_gather(list(matrix.view), row, **options)


def exchanged(me, matrix, **options):
    splits, rows = [1] * 4, matrix.view.contiguous().clone()
    return [1, 0, 3, me.rank + 1], dist.all_to_all_single(matrix.view, rows, splits, splits, **options)


def averaged(me, matrix, **options):
    return [2] * 4, dist.all_reduce(matrix.view, dist.ReduceOp.AVG, **options)


def scattered(me, matrix, **options):
    rows = torch.full((12, 2), me.rank + 1.0, device=me.device)
    return [4] * 4, dist.reduce_scatter_tensor(matrix.view, rows, **options)


def broadcast(me, matrix, **options):
    return [3] * 4, dist.broadcast(matrix.view, 2, **options)


def lose_in_every_call(me):
    me.init(pg_options=pg.MooncakeBackendOptions(4, False, False, False))
    kill_after_a_call(me, [1])
    for call in (gathered, gathered_in_a_list, exchanged, averaged, scattered, broadcast):
        for layout in ("contiguous", "stepped"):
            for async_op in (False, True):
                matrix = Guarded(torch.full((4, 2), me.rank + 1.0), layout, me.device)
                rows, work = call(me, matrix, async_op=async_op)
                finish(me, work, None)
                matrix.assert_holds(torch.tensor(rows, dtype=torch.float32).view(4, 1).repeat(1, 2))
                assert not async_op or pg.get_failed_ranks_hint(work).tolist() == [0, 1, 0, 0]
    for async_op in (False, True):
        matrix = Guarded(torch.ones(4, 2), "stepped", me.device)
        with raising("lost rank 1, and so the call's root"):
            finish(me, dist.broadcast(matrix.view, 1, async_op=async_op), None)
        with raising("lost rank 1, and so the call's root"):
            finish(me, dist.scatter(matrix.view, src=1, async_op=async_op), None)
    assert roll_call(me) == ([0, 2], [1])


def test_calls_finish_over_the_survivors_unless_their_root_is_lost(device):
    run_ranks(lose_in_every_call, 3, device, init=False, dying=[1])


def lose_with_copies(me):
    groups = [dist.new_group() for _ in range(3)]
    kill_after_a_call(me, [2])
    strided, together = torch.ones(2, 3).t(), [torch.ones(2, 3).t(), torch.ones(2)]
    sparse = torch.eye(3)[me.rank].to_sparse()
    with raising("lost rank 2"):
        dist.all_reduce(strided, group=groups[0])
    with raising("lost rank 2"):
        dist.all_reduce(sparse, group=groups[1])
    with dist._coalescing_manager(groups[2], async_ops=True) as manager:
        for tensor in together:
            dist.all_reduce(tensor, group=groups[2])
    assert [lost_by(work) for work in manager.works] == [[2]]
    with raising("lost rank 2"):
        manager.wait()
    assert [tensor.unique().tolist() for tensor in (strided, *together)] == [[2]] * 3
    assert sparse.to_dense().tolist() == [1, 1, 0]


def test_a_call_that_raises_for_a_loss_still_writes_its_copied_outputs():
    run_ranks(lose_with_copies, 3, dying=[2])


def lose_a_peer_of_transfers(me):
    me.init(pg_options=pg.MooncakeBackendOptions(0))
    pass_around(me, [0, 1, 2])
    dist.barrier()
    if me.rank == 2:
        me.await_event("0 has posted")
        me.await_event("1 has posted")
        me.die()
    tensors = [torch.full((3,), me.rank, device=me.device) for _ in range(4)]
    operations = [(dist.isend, 2), (dist.irecv, 2), (dist.isend, 1 - me.rank), (dist.irecv, 1 - me.rank)]
    works = dist.batch_isend_irecv(
        [dist.P2POp(op, tensor, peer) for (op, peer), tensor in zip(operations, tensors, strict=True)]
    )
    me.announce(f"{me.rank} has posted")
    # In reverse, so that a work which lost nothing may be the first to find the others' loss.
    for work in reversed(works):
        work.wait(PATIENCE)
    assert [lost_by(work) for work in works] == [[2], [2], [], []]
    assert (tensors[3].tolist(), mask_of(), dist.get_world_size()) == ([1 - me.rank] * 3, [1, 1, 0], 2)
    assert roll_call(me)[0] == [0, 1]


def test_with_options_the_wait_for_a_transfer_returns_and_its_work_reports_the_loss(device):
    run_ranks(lose_a_peer_of_transfers, 3, device, init=False, dying=[2])


def omit_the_top_rank(me):
    me.init(pg_options=pg.MooncakeBackendOptions(3))
    own = torch.tensor([me.rank + 1], device=me.device)

    def gather(slots):
        out = torch.full((slots,), -1, device=me.device)
        dist.all_gather_into_tensor(out, own, async_op=True).wait(PATIENCE)
        return out.tolist()

    with raising("mismatched calls"):
        gather(max(2, me.rank + 1))
    assert gather(3) == [1, 2, 3]
    kill_after_a_call(me, [2])
    assert gather(2 + me.rank) == [1, 2, 0][: 2 + me.rank]
    assert gather(3 - me.rank)[:2] == [1, 2]


def test_a_buffer_that_omits_the_top_rank_fails_only_if_that_rank_arrives(device):
    run_ranks(omit_the_top_rank, 3, device, init=False, dying=[2])


def outlive_the_others(me):
    me.init(pg_options=pg.MooncakeBackendOptions(0))
    kill_after_a_call(me, [0, 1, 3])
    assert roll_call(me) == ([2], [0, 1, 3])
    assert (mask_of(), dist.get_world_size()) == ([0, 0, 1, 0], 3)


def test_one_survivor_goes_on():
    run_ranks(outlive_the_others, 4, init=False, dying=[0, 1, 3])
