"""SGLang's recovery of a rank, twice in a row. On a GPU, each step replays a graph that is captured once."""

import itertools

import pytest
import torch
import torch.distributed as dist
from experts import Layer
from members import playing
from ranks import run_ranks

from mooncake import ep

SIZE = 4
# The processes from SIZE on replace these ranks, in turn.
VICTIMS = [0, 2]
# Each layout makes a device group and a CPU group of the ranks in each of its parts: 20 on a rank.
ALL, PAIRS, COLUMNS, ALONE = [[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0], [1], [2], [3]]
LAYOUTS = [ALL, PAIRS, COLUMNS, ALONE, ALL, ALONE, PAIRS, ALONE, COLUMNS, ALL]
STEPS_IN_A_PHASE = 3
LENGTH = 3000


class Group:
    def __init__(self, ranks, device, recovered):
        self.ranks = ranks
        self.mask = torch.ones(len(ranks), dtype=torch.int32, device=device)
        options = ep.MooncakeBackendOptions(self.mask, recovered)
        self.group = dist.new_group(ranks, backend=ep.BACKENDS[device], pg_options=options)


class Server:
    """One rank's groups, buffer and model, made in SGLang's order."""

    def __init__(self, me, recovered):
        self.me = me
        self.world_mask = torch.ones(SIZE, dtype=torch.int32, device=me.device)
        me.init(pg_options=ep.MooncakeBackendOptions(self.world_mask, recovered))
        made = [
            Group(ranks, device, recovered)
            for layout in LAYOUTS
            for ranks in layout
            for device in (me.device, "cpu")
        ]
        self.groups = [group for group in made if me.rank in group.ranks]
        assert len(self.groups) == 20
        self.layer = Layer(me, tokens=8)
        self.buffer = self.layer.buffer(self.groups[0].group)
        self.hidden = torch.zeros(LENGTH, device=me.device)
        self.outputs = self.forward()
        self.graph = torch.cuda.CUDAGraph() if me.device == "cuda" else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.outputs = self.forward()

    def forward(self):
        sums = [self.hidden.clone() for _ in self.groups[::2]]
        for total, group in zip(sums, self.groups[::2], strict=True):
            dist.all_reduce(total, group=group.group)
        gathered = self.hidden.new_zeros(SIZE, LENGTH)
        dist.all_gather_into_tensor(gathered, self.hidden, group=self.groups[0].group)
        rows, counts, handle, _, _ = self.layer.dispatch(self.buffer)
        combined, _, _ = self.layer.combine(self.buffer, self.layer.apply_experts(rows), handle)
        return sums, gathered, (rows, counts, handle), combined

    def step(self, seed, absent):
        """Run the model on new inputs, and check all that it gives, without the absent ranks."""
        hidden = torch.randint(100, (SIZE, LENGTH), generator=torch.Generator().manual_seed(seed)).float()
        hidden[list(absent)] = 0
        expected = Layer(self.me, seed, tokens=8, inactive=absent)
        self.hidden.copy_(hidden[self.me.rank])
        for name in ("x", "ids", "weights"):
            getattr(self.layer, name).copy_(getattr(expected, name))
        if self.graph:
            self.graph.replay()
        else:
            self.outputs = self.forward()
        sums, gathered, dispatched, combined = self.outputs
        for total, group in zip(sums, self.groups[::2], strict=True):
            assert torch.equal(total.cpu(), hidden[group.ranks].sum(0)), (seed, group.ranks)
        assert torch.equal(gathered.cpu(), hidden), seed
        expected.check_dispatch(*dispatched)
        expected.check_combine(combined)
        assert self.layer.active[:SIZE].tolist() == [rank not in absent for rank in range(SIZE)]
        self.check_members(absent)

    def check_members(self, absent):
        present = torch.zeros(SIZE, device=self.me.device)
        present[self.me.rank] = 1
        dist.all_reduce(present)
        assert present.tolist() == self.world_mask.tolist() == [rank not in absent for rank in range(SIZE)]
        for group in self.groups[1::2]:
            count = torch.ones(1)
            dist.all_reduce(count, group=group.group)
            assert count.item() == len(set(group.ranks) - set(absent))
        for group in self.groups:
            assert group.mask.tolist() == [rank not in absent for rank in group.ranks], group.ranks

    def join(self):
        ep.join_group(dist.group.WORLD)
        for group in self.groups:
            ep.join_group(group.group)
        self.buffer.update_ep_member()

    def try_to_recover(self, rank):
        if not all(ep.get_peer_state(dist.group.WORLD, [rank])):
            return False
        assert ep.recover_ranks(dist.group.WORLD, [rank]).status == ep.ProposalStatus.Applied
        for group in self.groups:
            if rank in group.ranks:
                result = ep.recover_ranks(group.group, [group.ranks.index(rank)])
                assert result.status == ep.ProposalStatus.Applied, result
        self.buffer.update_ep_member()
        self.layer.active[rank] = 1
        return True


def serve(me):
    """Return the step in which this rank saw each later replacement."""
    replaces = me.rank - SIZE
    me = playing(me, me.rank if replaces < 0 else VICTIMS[replaces], SIZE)
    if replaces >= 0:
        me.await_event(f"lost {me.rank}")
    server = Server(me, recovered=replaces >= 0)
    if replaces >= 0:
        server.join()
    seen = {}
    for phase in range(max(replaces + 1, 0), len(VICTIMS) + 1):
        seeds = itertools.count(100_000 * phase)
        for seed in itertools.islice(seeds, STEPS_IN_A_PHASE):
            server.step(seed, absent=())
        if phase == len(VICTIMS):
            return seen
        victim = VICTIMS[phase]
        me.announce(f"{me.rank} ended phase {phase}")
        if me.rank == victim:
            for rank in range(SIZE):
                me.await_event(f"{rank} ended phase {phase}")
            me.die()
        for seed in seeds:
            server.step(seed, absent=(victim,))
            me.announce(f"lost {victim}")
            if server.try_to_recover(victim):
                seen[victim] = seed
                break


@pytest.mark.kills
def test_two_ranks_are_recovered_one_after_the_other(device):
    _, first, _, second, replacement, last = run_ranks(serve, SIZE + 2, device, init=False, dying=VICTIMS)
    assert list(first) == VICTIMS
    assert (second, replacement, last) == (first, {2: first[2]}, {})
