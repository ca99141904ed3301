"""Two ranks on the transport that is named: a collective, a send, and going on after a kill."""

import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist

from mooncake import pg

os.environ["MOONCAKE_TRANSPORT"] = sys.argv[1]
pg.set_host_ip("127.0.0.1")
store = os.path.join(tempfile.mkdtemp(), "store")
child = os.fork()
rank = 1 if child else 0
options = pg.MooncakeBackendOptions(2)
dist.init_process_group("mooncake-cpu", f"file://{store}", rank=rank, world_size=2, pg_options=options)

terms = torch.randint(1000, (2, 1 << 18), generator=torch.Generator().manual_seed(1))
for _ in range(4):
    x = terms[rank].clone()
    dist.all_reduce(x)
    assert torch.equal(x, terms.sum(0))
if rank == 0:
    dist.send(terms[0], 1)
    os.kill(os.getpid(), signal.SIGKILL)
dist.recv(x, 0)
assert torch.equal(x, terms[0])
dist.all_reduce(x)
assert torch.equal(x, terms[0])
assert pg.get_active_ranks(dist.group.WORLD).tolist() == [0, 1]
assert os.waitpid(child, 0)[1] == signal.SIGKILL
dist.destroy_process_group()
print("ok")
