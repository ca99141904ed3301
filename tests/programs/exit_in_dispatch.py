"""Rank 1 exits while a daemon thread dispatches, with a peer that is busy or has paused."""

import itertools
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

import mooncake.pg
from mooncake.mooncake_ep_buffer import Buffer

store, device, peer = sys.argv[1:]
leaver = os.fork()
rank = 0 if leaver else 1
dist.init_process_group(
    mooncake.pg.BACKENDS[device], rank=rank, world_size=2, store=dist.FileStore(store, -1)
)
buffer = Buffer(dist.group.WORLD)
x, ids = torch.ones(4, 128, dtype=torch.bfloat16, device=device), torch.tensor([[0, 3]] * 4, device=device)
running = threading.Event()


def dispatch(calls):
    for call in calls:
        *_, event, _ = buffer.dispatch(x, ids, None, 4, 4, -1)
        if call == 10:
            running.set()
        # Python aborts if a daemon thread comes back from a wait in PyTorch during the exit.
        while device == "cuda" and not torch.cuda.current_stream().query():
            time.sleep(0.001)
        event.current_stream_wait()


def has_exited(child):
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


if rank == 1:
    threading.Thread(target=dispatch, args=(itertools.count(),), daemon=True).start()
    running.wait()
    sys.exit(7)

if peer == "paused":
    dispatch(range(11))
else:
    dispatch(itertools.takewhile(lambda _: not has_exited(leaver), itertools.count()))
    active = torch.ones(2, dtype=torch.int32, device=device)
    (rows, _), _, handle, *_ = buffer.dispatch(x, ids, active, 4, 4, -1)
    buffer.combine(x.new_zeros(rows.shape), ids, torch.ones(4, 2, device=device), active, -1, handle)
    assert active.tolist() == [1, 0]
assert os.waitstatus_to_exitcode(os.waitpid(leaver, 0)[1]) == 7
print("ok")
