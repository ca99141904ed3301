import torch
import torch.distributed as dist
from ranks import on_ranks


@on_ranks(2, 3)
def test_all_reduce(me):
    x = torch.full((5,), me.rank + 1.0, device=me.device)
    dist.all_reduce(x)
    assert x.tolist() == [me.size * (me.size + 1) / 2] * 5
    assert dist.get_backend() == dist.group.WORLD.name() == me.backend
