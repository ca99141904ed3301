"""Processes that die, fork and exit."""

import os
import pathlib
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

PROGRAMS = pathlib.Path(__file__).parent / "programs"


def die_in_new_group(me):
    dist.barrier()
    if me.rank == 2:
        me.die()
    group = dist.new_group()
    x = torch.ones(1)
    with pytest.raises(dist.DistBackendError, match="lost rank 2"):
        dist.all_reduce(x, group=group)
    dist.all_reduce(x, group=group)
    assert (x.item(), dist.get_world_size(group)) == (4, 2)


@pytest.mark.kills
def test_a_group_is_made_without_a_peer_that_dies():
    run_ranks(die_in_new_group, 3, dying=[2])


def die_in_init(me, victim):
    # The victim dies while it waits for rank 1, which comes only afterwards.
    if me.rank == victim:
        threading.Timer(0.5, lambda: (me.announce("dying"), me.die())).start()
        me.init()
    if me.rank == 1:
        me.await_event("dying")
        time.sleep(0.2)
    with pytest.raises(dist.DistBackendError, match=r"(lost|waiting for) rank"):
        me.init(timeout=timedelta(seconds=2))


@pytest.mark.kills
@pytest.mark.parametrize("victim", [0, 2])
def test_a_peer_dies_during_init(victim):
    run_ranks(die_in_init, 3, "cpu", victim, init=False, dying=[victim])


def die_with_data_loader_workers(me):
    if me.rank == 1:
        loader = torch.utils.data.DataLoader(range(100), num_workers=2, multiprocessing_context="fork")
        batches = iter(loader)
        assert next(batches).item() == 0
        workers = [worker.pid for worker in batches._workers]
        # Workers would otherwise notice within seconds that their parent has gone.
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        dist.send(torch.tensor(workers), 0)
        me.die()
    workers = torch.zeros(2, dtype=torch.int64)
    dist.recv(workers, 1)
    try:
        with pytest.raises(dist.DistBackendError, match="lost rank 1"):
            dist.barrier()
    finally:
        # This fails unless they were still there.
        for worker in workers.tolist():
            os.kill(worker, signal.SIGKILL)


@pytest.mark.kills
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_death_is_seen_while_data_loader_workers_live(transport):
    env = {"MOONCAKE_TRANSPORT": transport, "MOONCAKE_HOST_IP": "127.0.0.1", "MOONCAKE_FAILURE_TIMEOUT": "1h"}
    run_ranks(die_with_data_loader_workers, 2, dying=[1], env=env)


def finish_and_leave(me):
    x = torch.full((1 << 20,), float(me.rank))
    dist.broadcast(x, 0)
    if me.rank == 0:
        me.die()
    assert set(x.tolist()) == {0}


@pytest.mark.kills
def test_a_rank_that_has_finished_fails_no_peer():
    run_ranks(finish_and_leave, 4, dying=[0])


def run_program(*command):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout) == (0, "ok\n"), ran.stderr
    return ran.stderr


def test_fork_before_and_after_init_and_exit_with_work_pending(tmp_path):
    errors = run_program(sys.executable, PROGRAMS / "fork_and_exit.py", tmp_path / "store")
    assert "Traceback" not in errors


@pytest.mark.parametrize("peer", ["busy", "paused"])
def test_exit_while_a_daemon_thread_dispatches(tmp_path, device, peer):
    run_program(sys.executable, PROGRAMS / "exit_in_dispatch.py", tmp_path / "store", device, peer)


def test_a_job_over_tcp_goes_on_after_a_kill():
    run_program(sys.executable, PROGRAMS / "over_network.py", "tcp")


def test_ranks_with_tiny_separate_shm_a_loopback_hostname_and_only_ipv6():
    namespaces = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
    if subprocess.run(["sh", "-c", f"{' '.join(namespaces)} ip link set lo up"]).returncode != 0:
        pytest.skip("this machine lacks namespaces or the ip command")
    run_program(*namespaces, sys.executable, PROGRAMS / "confined.py")
