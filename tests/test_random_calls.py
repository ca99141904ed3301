"""Draws an operation, dtype, size, strides and subgroup, and compares the result with a plain oracle."""

import os
import random

import torch.distributed as dist
from cases import COLLECTIVES, REDUCTIONS, Case
from ranks import on_ranks
from tensors import LAYOUTS, ONLY_MOVED, REDUCIBLE, ops_for

SEED = int(os.environ.get("MOONCAKE_TEST_SEED", "0"))
CASES = {"cpu": 200, "cuda": 30}


@on_ranks(*range(1, 9), gpu=[1, 2, 3, 8])
def test_random_calls_match_the_oracle(me):
    shared = random.Random(SEED * 100 + me.size)
    memberships = [sorted(shared.sample(range(me.size), shared.randint(1, me.size))) for _ in range(2)]
    subgroups = [(members, dist.new_group(members)) for members in memberships]
    groups = [(range(me.size), None)] * 2 + subgroups
    for _ in range(CASES[me.device]):
        collective, (members, group) = shared.choice(COLLECTIVES), shared.choice(groups)
        dtype = shared.choice(REDUCIBLE if collective in REDUCTIONS else REDUCIBLE + ONLY_MOVED)
        drawn = {
            "dtype": dtype,
            "op": shared.choice(ops_for(dtype)),
            "rows": int(2 ** shared.uniform(-0.5, 7)),
            "columns": int(2 ** shared.uniform(0, 8)),
            "root": shared.randrange(len(members)),
            "async_op": shared.random() < 0.5,
            "seed": shared.getrandbits(32),
        }
        if me.rank in members:
            try:
                collective(Case(me.device, layouts=LAYOUTS, group=group, **drawn))
            except Exception as error:
                raise AssertionError(f"{collective.__name__} over {members} with {drawn}") from error
    for _, group in subgroups:
        dist.destroy_process_group(group)
