"""Every wait is bounded, can be ended, and lets the rest of the process run."""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from members import roll_call
from ranks import GROUP_TIMEOUT, on_ranks, run_ranks

from mooncake import pg

BRIEFLY = timedelta(milliseconds=200)


def soon(action, *args):
    threading.Timer(0.3, action, args).start()


def all_reduce_and_finish(me, group=None):
    """On a GPU the error of a call comes with the wait for it."""
    dist.all_reduce(torch.ones(1, device=me.device), group=group, async_op=True).wait(timedelta(seconds=50))


@on_ranks(2)
def test_a_call_times_out_and_names_the_late_rank(me):
    group = dist.new_group()
    all_reduce_and_finish(me, group)
    group.set_timeout(BRIEFLY)
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out after 200ms waiting for rank 1"):
            all_reduce_and_finish(me, group)
    dist.barrier()
    if me.rank == 1:
        with pytest.raises(dist.DistBackendError, match=r"timed out .* rank 1"):
            all_reduce_and_finish(me, group)
    group.set_timeout(GROUP_TIMEOUT)
    assert roll_call(me, group) == ([0, 1], [])
    dist.destroy_process_group(group)


@on_ranks(2)
def test_abort_from_another_thread(me):
    group = dist.new_group()
    all_reduce_and_finish(me, group)
    if me.rank == 0:
        soon(group.abort)
        with pytest.raises(dist.DistBackendError, match="was aborted"):
            all_reduce_and_finish(me, group)
    dist.barrier()
    if me.rank == 1:
        with pytest.raises(dist.DistBackendError, match="rank 0: it aborted"):
            all_reduce_and_finish(me, group)
            # Rank 0 had done its part of the call that it aborted.
            all_reduce_and_finish(me, group)
    dist.destroy_process_group(group)


@on_ranks(2, gpu=[])
def test_a_timeout_of_zero_passes_at_once(me):
    group = dist.new_group()
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out .* waiting for rank 1"):
            group.monitored_barrier(timedelta(0))
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks(4, gpu=[])
def test_a_monitored_barrier_names_the_late_ranks(me):
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=60))
    if me.rank in (0, 2):
        with pytest.raises(dist.DistBackendError, match=r"waiting for ranks \[1 3\]"):
            group.monitored_barrier(timedelta(seconds=1), wait_all_ranks=True)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks(2, gpu=[])
def test_a_call_may_have_a_longer_timeout_than_its_group(me):
    group, x = dist.new_group(), torch.ones(1)
    group.set_timeout(BRIEFLY)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=60)
    time.sleep(0.6 * me.rank)
    group.allreduce([x], options).wait()
    assert x.item() == 2
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out after 200ms waiting for rank 1"):
            dist.recv(x, 1, group)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks(2, gpu=[])
@pytest.mark.parametrize("start", ["isend", "irecv"])
def test_the_future_of_a_transfer_times_out(me, start):
    group = dist.new_group()
    group.set_timeout(BRIEFLY)
    if me.rank == 0:
        with pytest.raises(RuntimeError, match="timed out after 200ms waiting for rank 1"):
            getattr(dist, start)(torch.ones(1), 1, group).get_future().wait()
    dist.barrier()
    dist.destroy_process_group(group)


def init_alone(me):
    me.size = 2
    with pytest.raises(dist.DistBackendError, match="timed out after 200ms waiting for rank 1"):
        me.init(timeout=BRIEFLY)


def test_init_times_out():
    run_ranks(init_alone, 1, init=False)


WAITS = {
    "all_reduce": lambda me: dist.all_reduce(torch.ones(1)),
    "coalesced": lambda me: dist.all_reduce_coalesced([torch.ones(1), torch.ones(1)]),
    "wait": lambda me: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "send": lambda me: dist.send(torch.ones(1), 1),
    "new_group": lambda me: dist.new_group(),
    "init": lambda me: me.init(),
    "report": lambda me: pg.get_local_success(dist.barrier(async_op=True)),
    "join": lambda me: pg.join_group(dist.new_group(pg_options=pg.MooncakeBackendOptions(2, True))),
    "activate": lambda me: pg.activate_ranks(
        dist.new_group([0], pg_options=pg.MooncakeBackendOptions(2)), [1]
    ),
}


def press_ctrl_c(wait, *args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    soon(os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        wait(*args)


def interrupt(me, wait):
    if me.rank == 0:
        press_ctrl_c(WAITS[wait], me)
        if dist.is_initialized():
            dist.group.WORLD.abort()
        me.announce("interrupted")
    me.await_event("interrupted")


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    # The wait's own timeout would end it only after this one.
    run_ranks(interrupt, 2, "cpu", wait, init=wait != "init", timeout_s=25)


@on_ranks(2, gpu=[])
def test_an_interrupted_receive_takes_no_later_message(me):
    abandoned, x = torch.zeros(1), torch.tensor([float(me.rank)])
    if me.rank == 0:
        press_ctrl_c(dist.recv, abandoned, 1)
    dist.barrier()
    (dist.recv if me.rank == 0 else dist.send)(x, 1 - me.rank)
    assert (abandoned.item(), x.item()) == (0, 1)


def destroy_in_a_signal_handler(me):
    def leave(*_):
        dist.destroy_process_group()
        sys.exit(3)

    if me.rank == 0:
        signal.signal(signal.SIGTERM, leave)
        soon(os.kill, os.getpid(), signal.SIGTERM)
        with pytest.raises(SystemExit):
            dist.barrier()
        me.announce("left")
    me.await_event("left")


def test_a_signal_handler_may_destroy_the_waiting_group():
    run_ranks(destroy_in_a_signal_handler, 2, timeout_s=40)


@on_ranks(2, gpu=[])
def test_a_harmless_signal_does_not_end_a_wait(me):
    x = torch.ones(1)
    if me.rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: me.announce("handled"))
        soon(os.kill, os.getpid(), signal.SIGUSR1)
    else:
        me.await_event("handled")
    dist.all_reduce(x)
    assert x.item() == 2


@on_ranks(2, gpu=[])
def test_work_goes_on_while_a_rank_holds_the_gil(me):
    x, released = torch.ones(1 << 20), me.folder / "released the GIL"
    if me.rank == 0:
        os.mkfifo(released)
    dist.barrier()
    if me.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        work.get_future()
        # A PyDLL keeps the GIL, here until the peer has finished and opened the other end.
        os.close(ctypes.PyDLL(None).open(bytes(released), os.O_RDONLY))
        work.wait()
    else:
        dist.all_reduce(x)
        os.close(os.open(released, os.O_WRONLY))
    assert set(x.tolist()) == {2}


def hold_up_the_group(me):
    roll_call(me)
    pg.set_collective_timeout_us(500_000)
    if me.rank == 1:
        ctypes.PyDLL(None).usleep(1_500_000)
        if me.device == "cuda":
            torch.cuda._sleep(3_000_000_000)
    assert roll_call(me) == ([0, 1], [])


def test_a_rank_that_holds_the_gil_or_the_gpu_beyond_the_failure_timeout_stays_a_member(device):
    run_ranks(hold_up_the_group, 2, device)
