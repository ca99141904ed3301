"""Importing this registers the torch.distributed backends `mooncake` (CUDA) and `mooncake-cpu`."""

import functools

import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions

from mooncake import _runtime

__all__ = ["BACKENDS"]

BACKENDS = {"cuda": "mooncake", "cpu": "mooncake-cpu"}
"""The backend's name for each device type."""

# When a program inits again, a quick rank must not reach a store whose server is about to end.
_first_store: Store | None = None


def _create(device: str, group: _DistributedBackendOptions, pg_options: object) -> dist.ProcessGroup:
    global _first_store
    backend = BACKENDS[device]
    if pg_options is not None:
        raise ValueError(f"{backend} does not support pg_options of type {type(pg_options).__qualname__}")
    shim = _runtime.shim()
    is_default = not group.global_ranks_in_group
    node = shim.Node(group.group_rank) if is_default else _runtime.node()
    made: dist.ProcessGroup = shim.new_process_group(
        node=node,
        owns_node=is_default,
        backend=backend,
        on_gpu=device == "cuda",
        name=f"{backend}/{group.group_id}",
        ranks=group.global_ranks_in_group or range(group.group_size),
        rank=group.group_rank,
        store=group.store,
        timeout=group.timeout,
    )
    if is_default:
        _runtime.nodes[made] = node
        if _first_store is None:
            _first_store = group.store
    return made


for _device, _backend in BACKENDS.items():
    dist.Backend.register_backend(
        _backend, functools.partial(_create, _device), extended_api=True, devices=[_device]
    )
