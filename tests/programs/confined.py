"""Two ranks in new namespaces: IPv6 only, a hostname that maps to loopback, a 4 KiB /dev/shm each."""

import ctypes
import os
import socket
import subprocess

import torch
import torch.distributed as dist

import mooncake.pg  # noqa: F401

CLONE_NEWNS, CLONE_NEWIPC = 0x20000, 0x8000000

# A new network namespace has no address. In any other, what follows would do harm.
assert not subprocess.check_output(["ip", "-oneline", "address"]), "run this under unshare"
subprocess.run("ip link set lo up && ip address del 127.0.0.1/8 dev lo", shell=True, check=True)
socket.sethostname("localhost")

child = os.fork()
assert ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0
subprocess.run("mount -t tmpfs -o size=4k tmpfs /dev/shm", shell=True, check=True)
dist.init_process_group("mooncake-cpu", "tcp://[::1]:29500", rank=0 if child else 1, world_size=2)
x = torch.ones(32 << 20)
dist.all_reduce(x)
assert x.min() == x.max() == 2
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
    print("ok")
