"""Imports, forks into two ranks, forks again after init, and lets one rank exit with work pending."""

import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import mooncake.pg  # noqa: F401


def exit_status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


leaver = os.fork()
rank = 0 if leaver else 1
dist.init_process_group("mooncake-cpu", rank=rank, world_size=2, store=dist.FileStore(sys.argv[1], -1))
blocked = dist.new_group()
x = torch.ones(1)
unfinished = dist.irecv(torch.ones(1), 1 - rank, tag=1)

child = os.fork()
if not child:
    for use in (lambda: dist.all_reduce(x), dist.new_group, unfinished.wait):
        with pytest.raises(dist.DistBackendError, match="forked"):
            use()
    assert dist.get_world_size() == 2
    dist.destroy_process_group()
    sys.exit(5)
assert exit_status(child) == 5
dist.all_reduce(x)
assert x.item() == 2

if rank == 1:
    threading.Thread(target=dist.barrier, args=(blocked,), daemon=True).start()
    dist.all_reduce(torch.ones(2, 2).t(), async_op=True).get_future().then(lambda _: None)
    dist.isend(x, 0)
    time.sleep(0.2)
    sys.exit(7)

assert exit_status(leaver) == 7
with pytest.raises(dist.DistBackendError, match="lost rank 1"):
    unfinished.wait()
print("ok")
