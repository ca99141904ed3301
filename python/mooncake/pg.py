"""Importing this registers the torch.distributed backends `mooncake` (CUDA) and `mooncake-cpu`."""

import functools

import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions

from mooncake import _runtime
from mooncake._membership import (
    ProposalResponse,
    ProposalStatus,
    SyncAfterFailureResponse,
    SyncAfterFailureStatus,
    activate_ranks,
    deactivate_ranks,
    extend_group_size_to,
    get_active_ranks,
    get_current_epoch,
    get_failed_ranks_hint,
    get_local_success,
    get_num_synced_ranks,
    get_peer_state,
    join_group,
    sync_after_failure,
)
from mooncake._options import MooncakeBackendOptions
from mooncake._settings import (
    set_collective_timeout_us,
    set_device_filter,
    set_fault_reconciliation_window_us,
    set_host_ip,
    set_p2p_timeout_us,
    set_transfer_engine,
)

__all__ = [
    "BACKENDS",
    "MooncakeBackendOptions",
    "ProposalResponse",
    "ProposalStatus",
    "SyncAfterFailureResponse",
    "SyncAfterFailureStatus",
    "ViewUpdateStatus",
    "activate_ranks",
    "deactivate_ranks",
    "extend_group_size_to",
    "get_active_ranks",
    "get_current_epoch",
    "get_failed_ranks_hint",
    "get_local_success",
    "get_num_synced_ranks",
    "get_peer_state",
    "join_group",
    "recover_ranks",
    "set_collective_timeout_us",
    "set_device_filter",
    "set_fault_reconciliation_window_us",
    "set_host_ip",
    "set_p2p_timeout_us",
    "set_transfer_engine",
    "sync_after_failure",
]

ViewUpdateStatus = ProposalStatus
recover_ranks = activate_ranks

BACKENDS = {"cuda": "mooncake", "cpu": "mooncake-cpu"}
"""The backend's name for each device type."""

# When a program inits again, a quick rank must not reach a store whose server is about to end.
_first_store: Store | None = None


def _create(device: str, group: _DistributedBackendOptions, pg_options: object) -> dist.ProcessGroup:
    global _first_store
    backend = BACKENDS[device]
    if pg_options is not None and not isinstance(pg_options, MooncakeBackendOptions):
        raise ValueError(
            f"{backend} takes MooncakeBackendOptions, not pg_options of type {type(pg_options).__qualname__}"
        )
    shim = _runtime.shim()
    options = shim.Options()
    if pg_options is not None:
        options = shim.Options(
            pg_options.max_group_size,
            pg_options.is_extension,
            pg_options.auto_deactivate_on_failure,
            pg_options.auto_sync_on_failure,
        )
    is_default = not group.global_ranks_in_group
    node = shim.Node(group.group_rank, group.store) if is_default else _runtime.node()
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
        options=options,
        mask=None if pg_options is None else pg_options.active_ranks,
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
