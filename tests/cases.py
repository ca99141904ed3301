"""Every collective, as a function that makes the call and checks all of its tensors."""

import dataclasses
import random

import torch
import torch.distributed as dist
from tensors import Guarded, draw, reduce_op, reduced


@dataclasses.dataclass
class Case:
    device: str
    dtype: torch.dtype = torch.float32
    rows: int = 3
    columns: int = 5
    op: str = "SUM"
    layouts: tuple = ("contiguous",)
    root: int = 0
    async_op: bool = False
    group: object = None
    seed: int = 0

    def __post_init__(self):
        self.rank, self.ranks = dist.get_rank(self.group), range(dist.get_world_size(self.group))
        # Ranks need not agree on layouts.
        self._layouts = random.Random(self.seed + self.rank)
        self._expected = []

    def data(self, source, target=0, rows=None):
        return draw(
            (self.rows if rows is None else rows, self.columns), self.dtype, self.seed, source, target
        )

    def uneven(self, source, target=0):
        return self.data(source, target, rows=(self.seed + 2 * source + target) % 3 * self.rows)

    def total(self, target=0, part=None):
        return reduced([(part or self.data)(source, target) for source in self.ranks], self.op)

    def tensor(self, before, after=None):
        guarded = Guarded(before, self._layouts.choice(self.layouts), self.device)
        self._expected.append((guarded, after))
        return guarded.view

    def output(self, after):
        return self.tensor(draw(after.shape, self.dtype, -1), after)

    def call(self, function, *args, **kwargs):
        work = function(*args, **kwargs, group=self.group, async_op=self.async_op)
        if self.async_op:
            work.wait()
        for guarded, after in self._expected:
            guarded.assert_holds(after)


def join(parts):
    # torch.cat lacks some dtypes.
    bits = [part.view(torch.uint8) if part.element_size() == 1 else part for part in parts]
    return torch.cat(bits).view(parts[0].dtype)


def all_reduce(c):
    c.call(dist.all_reduce, c.tensor(c.data(c.rank), c.total()), reduce_op(c.op))


def all_reduce_coalesced(c):
    tensors = [c.tensor(c.data(c.rank, i), c.total(i)) for i in range(3)]
    c.call(dist.all_reduce_coalesced, tensors, reduce_op(c.op))


def reduce(c):
    tensor = c.tensor(c.data(c.rank), c.total() if c.rank == c.root else None)
    c.call(dist.reduce, tensor, op=reduce_op(c.op), group_dst=c.root)


def reduce_scatter_list(c):
    def part(source, target):
        return c.data(source, target, rows=len(c.uneven(0, target)))

    inputs = [c.tensor(part(c.rank, target)) for target in c.ranks]
    c.call(dist.reduce_scatter, c.output(c.total(c.rank, part)), inputs, reduce_op(c.op))


def reduce_scatter_tensor(c):
    whole = c.tensor(join([c.data(c.rank, target) for target in c.ranks]))
    c.call(dist.reduce_scatter_tensor, c.output(c.total(c.rank)), whole, reduce_op(c.op))


def broadcast(c):
    c.call(dist.broadcast, c.tensor(c.data(c.rank), c.data(c.root)), group_src=c.root)


def all_gather_list(c):
    c.call(dist.all_gather, [c.output(c.uneven(source)) for source in c.ranks], c.tensor(c.uneven(c.rank)))


def all_gather_tensor(c):
    whole = c.output(join([c.data(source) for source in c.ranks]))
    c.call(dist.all_gather_into_tensor, whole, c.tensor(c.data(c.rank)))


def all_gather_coalesced(c):
    outputs = [[c.output(c.data(source, i)) for i in range(2)] for source in c.ranks]
    c.call(dist.all_gather_coalesced, outputs, [c.tensor(c.data(c.rank, i)) for i in range(2)])


def gather(c):
    outputs = [c.output(c.data(source)) for source in c.ranks] if c.rank == c.root else None
    c.call(dist.gather, c.tensor(c.data(c.rank)), outputs, group_dst=c.root)


def scatter(c):
    inputs = [c.tensor(c.data(c.root, target)) for target in c.ranks] if c.rank == c.root else None
    c.call(dist.scatter, c.output(c.data(c.root, c.rank)), inputs, group_src=c.root)


def all_to_all_list(c):
    outputs = [c.output(c.uneven(source, c.rank)) for source in c.ranks]
    c.call(dist.all_to_all, outputs, [c.tensor(c.uneven(c.rank, target)) for target in c.ranks])


def all_to_all_even(c):
    output = c.output(join([c.data(source, c.rank) for source in c.ranks]))
    c.call(dist.all_to_all_single, output, c.tensor(join([c.data(c.rank, target) for target in c.ranks])))


def all_to_all_uneven(c):
    taken = [c.uneven(source, c.rank) for source in c.ranks]
    given = [c.uneven(c.rank, target) for target in c.ranks]
    splits = [[len(part) for part in parts] for parts in (taken, given)]
    c.call(dist.all_to_all_single, c.output(join(taken)), c.tensor(join(given)), *splits)


REDUCTIONS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter_list, reduce_scatter_tensor]
MOVES = [
    *(broadcast, gather, scatter),
    *(all_gather_list, all_gather_tensor, all_gather_coalesced),
    *(all_to_all_list, all_to_all_even, all_to_all_uneven),
]
COLLECTIVES = REDUCTIONS + MOVES
