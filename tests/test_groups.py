"""Making and destroying groups, and what PyTorch builds on them."""

import os
import pathlib
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, run_ranks
from torch.distributed.device_mesh import init_device_mesh


def members_of(group, device):
    gathered = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(gathered, torch.tensor([dist.get_rank()], device=device), group=group)
    return gathered.tolist()


@on_ranks(3, 5)
def test_overlapping_subgroups(me):
    for members in ([0, 2], [1], list(range(1, me.size))):
        group = dist.new_group(members)
        if me.rank in members:
            assert members_of(group, me.device) == members
        dist.destroy_process_group(group)


def use_device_mesh(me):
    if me.device == "cuda":
        torch.cuda.set_device(0)
    mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("outer", "inner"))
    assert members_of(mesh.get_group("outer"), me.device) == [me.rank % 2, me.rank % 2 + 2]
    assert members_of(mesh.get_group("inner"), me.device) == [me.rank & 2, (me.rank & 2) + 1]
    assert dist.get_backend(mesh.get_group("inner")) == me.backend


def test_device_mesh(device):
    run_ranks(use_device_mesh, 4, device)


@on_ranks(2)
def test_functional_collectives(me):
    world, x = dist.group.WORLD, torch.tensor([1.0, 2.0], device=me.device) + 2 * me.rank
    assert functional.all_reduce(x, "avg", world).tolist() == [2, 3]
    assert functional.all_gather_tensor(x, 0, world).tolist() == [1, 2, 3, 4]
    assert functional.reduce_scatter_tensor(x, "sum", 0, world).tolist() == [4 + 2 * me.rank]
    assert functional.all_to_all_single(x, None, None, world).tolist() == [1 + me.rank, 3 + me.rank]
    assert [y.tolist() for y in functional.all_reduce_coalesced([x, -x], "max", world)] == [[3, 4], [-1, -2]]


def use_subgroups_of_gloo(me):
    for store in ("first", "second"):
        me.init("gloo", store=dist.FileStore(str(me.folder / store), -1))
        for members in ([0, 1], [1, 2], [0, 1, 2]):
            group = dist.new_group(members, backend=me.backend)
            if me.rank in members:
                assert members_of(group, me.device) == members
            # Only some ranks are then left without a group, and they must keep their links.
            if members == [1, 2]:
                dist.destroy_process_group(group)
        dist.destroy_process_group()


def test_groups_beside_a_gloo_default_group():
    run_ranks(use_subgroups_of_gloo, 3, init=False, env={"GLOO_SOCKET_IFNAME": "lo"})


def init_again(me):
    for late in range(me.size):
        if me.rank == late:
            time.sleep(0.2)
        me.init()
        assert members_of(None, me.device) == members_of(dist.new_group(), me.device) == list(range(me.size))
        if me.rank == late:
            time.sleep(0.2)
        dist.destroy_process_group()


def test_init_again_on_the_same_store_with_one_rank_late(device):
    run_ranks(init_again, 3 if device == "cpu" else 2, device, init=False)


def footprint():
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": sum("memfd:" in line for line in maps),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": len(maps),
    }


def make_and_destroy_groups(me):
    def cycle(count):
        for _ in range(count):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)
        dist.barrier()
        counts = footprint()
        dist.barrier()
        return counts

    before, after = cycle(50), cycle(500)
    # The Go runtime adds a thread, with its stack and arena, whenever more of them block at once.
    allowed = {"descriptors": 0, "shared mappings": 0, "threads": 8, "mappings": 50}
    assert all(after[what] - before[what] <= allowed[what] for what in allowed), (before, after)


def test_500_groups_leave_nothing_behind():
    run_ranks(make_and_destroy_groups, 2)


def keep_1024_groups(me):
    for group in [dist.new_group() for _ in range(1024)]:
        assert members_of(group, me.device) == [0, 1]


def test_1024_live_groups():
    run_ranks(keep_1024_groups, 2)


def destroy_on_one_rank(me):
    group, x = dist.new_group(), torch.ones(1)
    dist.all_reduce(x, group=group)
    if me.rank == 0:
        dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="is closed" if me.rank == 0 else "rank 0: it closed"):
        group.allreduce([x]).wait()
    assert members_of(None, me.device) == [0, 1]


def test_only_one_rank_destroys():
    run_ranks(destroy_on_one_rank, 2)


@on_ranks(3, 2)
def test_a_barrier_holds_back_every_rank(me):
    for late, async_op in enumerate((False, True)):
        arrived = me.folder / f"arrived {late}"
        if me.rank == late:
            time.sleep(0.1)
            arrived.touch()
        work = dist.barrier(async_op=async_op)
        if async_op:
            work.wait()
        assert arrived.exists()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@on_ranks(2)
def test_functional_collectives_under_torch_compile(me, compiler):
    @torch.compile(backend=compiler, fullgraph=True)
    def step(x):
        return functional.all_gather_tensor(
            functional.all_reduce(x + 1, "sum", dist.group.WORLD), 0, dist.group.WORLD
        )

    assert step(torch.tensor([float(me.rank)], device=me.device)).tolist() == [3, 3]
