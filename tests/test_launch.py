"""`python -m mooncake run` with ranks that find each other through PyTorch's env:// init."""

import os
import subprocess
import sys

from go_programs import go_program

# Rank 0 is killed once Gloo has worked. Its replacement and the survivor then meet in the store.
RANK = """
import os, signal, torch, torch.distributed as dist
if "MOONCAKE_REPLACEMENT" not in os.environ:
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
store, rank, size = next(dist.rendezvous("env://"))
if rank == 1:
    store.set("total", str(total.item()))
    print(store.get("echo").decode())
elif "MOONCAKE_REPLACEMENT" in os.environ:
    store.set("echo", f"{store.get('total').decode()} from {rank} of {size}")
    store.get("echo")
else:
    store.get("total")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_pytorch_ranks_start_and_rank_zero_is_replaced() -> None:
    path = f"{go_program('cmd/mooncake').parent}{os.pathsep}{os.environ['PATH']}"
    job = subprocess.run(
        [sys.executable, "-m", "mooncake", "run", "-n", "2", "--respawn", sys.executable, "-c", RANK],
        env=os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines()[-1] == "3 from 0 of 2"
    assert job.stderr.count("rank 0 respawned") == 1
