"""All-reduce of an ordinary CUDA tensor through PyTorch's symmetric memory: the peer on a GPU."""

from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from mooncake.bench.collectives import Collective
from mooncake.bench.workload import Workload

_VECTOR_BYTES = 16


def load(call: dict[str, Any], buffers: Collective, two_shot: bool) -> Workload | None:
    """Return None for a call that these kernels cannot make."""
    data, group = buffers.out, buffers.group
    if (
        (call["operation"], call["reduce"]) != ("all_reduce", "sum")
        or data.dtype not in (torch.bfloat16, torch.float32)
        or group.size() not in (2, 4, 8)
        or data.nbytes % (_VECTOR_BYTES * group.size())
    ):
        return None
    shared = symmetric_memory.empty(len(data), dtype=data.dtype, device=data.device)
    symmetric_memory.rendezvous(shared, group)
    name, ops = group.group_name, torch.ops.symm_mem
    if not two_shot:
        result = torch.empty_like(data)
        return Workload(
            lambda: ops.one_shot_all_reduce_copy_out(shared, data, "sum", name, result),
            lambda: (buffers.reset(), result.fill_(torch.nan)),
            lambda: [result],
        )

    def with_copies() -> None:
        shared.copy_(data)
        ops.two_shot_all_reduce_(shared, "sum", name)
        data.copy_(shared)

    return Workload(with_copies, buffers.reset, buffers.output)
