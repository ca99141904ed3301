"""PyTorch's kinds of parallelism train a transformer to the losses of one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, WIDTH, HEAD_WIDTH, BLOCKS = 64, 32, 8, 2
STEPS, BATCH, LENGTH = 6, 12, 16
TOLERANCE = 1e-5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.attention_norm(x)
        # Under tensor parallelism a rank has only some of the heads.
        heads = [
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def new_model(me, seed=0):
    torch.manual_seed(seed)
    return Transformer().to(me.device)


def train(model, batches):
    """Return the loss of each sequence at each step."""
    # Adam would hide a gradient of the wrong scale.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, foreach=False)
    history = []
    for tokens in batches:
        losses = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(losses.detach().mean(1))
    return torch.stack(history)


def loss_error(me, model, share, shares):
    """Train on one share of each batch, and return the furthest that a loss is from that of one process."""
    generator = torch.Generator().manual_seed(1)
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1), generator=generator).to(me.device)
    expected = train(new_model(me), batches).chunk(shares, 1)[share]
    return (train(model, batches.chunk(shares, 1)[share]) - expected).abs().max().item()


def replicate(me, **options):
    # Only DDP's broadcast gives the other ranks the weights of rank 0. Small buckets overlap many calls.
    return DistributedDataParallel(new_model(me, seed=me.rank), bucket_cap_mb=0.01, **options)


def shard(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split_layers(model, mesh):
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("mix", "down")}
    plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
    plan["head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh, plan)


def local_shape(parameter):
    return tuple(parameter.to_local().shape)


@on_ranks(2, 4, gpu=[2, 4])
@pytest.mark.parametrize(
    "option", [None, "find_unused_parameters", "gradient_as_bucket_view", "static_graph"]
)
def test_ddp(me, option):
    model = replicate(me, **({option: True} if option else {}))
    assert loss_error(me, model, me.rank, me.size) < TOLERANCE


def average_in_two_calls(buckets_seen, bucket):
    """A hook whose second call is made, and waited for, in the callback of the first."""
    buckets_seen.add(bucket.index())
    gradients, size = bucket.buffer(), dist.get_world_size()
    part = gradients.new_empty(len(gradients) // size)

    def gather(summed):
        work = dist.all_gather_into_tensor(gradients, summed.value()[0] / size, async_op=True)
        return work.get_future().wait()[0]

    # Waiting keeps the calls of two buckets in the same order on all ranks.
    averaged = dist.reduce_scatter_tensor(part, gradients, async_op=True).get_future().then(gather)
    averaged.wait()
    return averaged


def average_in_background(buckets_seen, bucket):
    buckets_seen.add(bucket.index())
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0] / dist.get_world_size())


@on_ranks(2, 4, gpu=[2, 4])
@pytest.mark.parametrize("hook", [average_in_background, average_in_two_calls])
def test_ddp_with_a_hook_that_uses_futures(me, hook):
    model, buckets_seen = replicate(me), set()
    model.register_comm_hook(buckets_seen, hook)
    assert loss_error(me, model, me.rank, me.size) < TOLERANCE
    assert len(buckets_seen) > 1


def skip_second_bucket(buckets_seen, bucket):
    return (noop_hook if bucket.index() == 1 else average_in_background)(buckets_seen, bucket)


@on_ranks(2)
def test_one_missing_reduction_is_far_outside_the_tolerance(me):
    model = replicate(me)
    model.register_comm_hook(set(), skip_second_bucket)
    assert loss_error(me, model, me.rank, me.size) > 100 * TOLERANCE


@on_ranks(2, 4, gpu=[2, 4])
def test_fsdp2(me):
    model = shard(new_model(me), init_device_mesh(me.device, (me.size,)))
    assert local_shape(model.blocks[0].down.weight) == (WIDTH // me.size, 4 * WIDTH)
    assert loss_error(me, model, me.rank, me.size) < TOLERANCE


@on_ranks(2, 4, gpu=[2, 4])
def test_tensor_parallelism(me):
    model = split_layers(new_model(me), init_device_mesh(me.device, (me.size,)))
    assert local_shape(model.blocks[0].down.weight) == (WIDTH, 4 * WIDTH // me.size)
    assert loss_error(me, model, 0, 1) < TOLERANCE


@on_ranks(4)
def test_fsdp2_over_tensor_parallelism_on_a_2d_mesh(me):
    mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("data", "tensor"))
    model = shard(split_layers(new_model(me), mesh["tensor"]), mesh["data"])
    assert local_shape(model.blocks[0].down.weight) == (WIDTH // 2, 4 * WIDTH // 2)
    assert loss_error(me, model, mesh.get_local_rank("data"), 2) < TOLERANCE
