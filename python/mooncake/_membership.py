"""Reads and changes who is in a group. Ranks are those within the group."""

import dataclasses
import enum
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from mooncake import _runtime

Group = dist.ProcessGroup | Backend
"""A process group, or its `_get_backend(device)`."""


class ProposalStatus(enum.Enum):
    """What became of an activation or a deactivation."""

    Rejected = 0
    Applied = 1
    AppliedWithDroppedRanks = 2


class SyncAfterFailureStatus(enum.Enum):
    """Whether a sync changed the mask. It is rejected on a rank that is not active."""

    Reconciled = 0
    NoPending = 1
    Rejected = 2


@dataclasses.dataclass(frozen=True)
class ProposalResponse:
    """The result of an activation or a deactivation. Dropped ranks were lost while it was being made."""

    status: ProposalStatus
    new_epoch: int
    dropped_ranks: list[int]
    reject_reason: str


@dataclasses.dataclass(frozen=True)
class SyncAfterFailureResponse:
    """The result of `sync_after_failure`."""

    status: SyncAfterFailureStatus
    reject_reason: str


def get_active_ranks(backend: Group) -> torch.Tensor:
    """Return the live int32 mask, with an entry for each slot of the capacity.

    This also takes out the ranks that have deactivated themselves.
    """
    mask: torch.Tensor = _runtime.shim().Members(backend).active_ranks()
    return mask


def get_current_epoch(backend: Group) -> int:
    """Return a number that grows with each change of membership, also in the background."""
    return int(_runtime.shim().Members(backend).epoch())


def get_num_synced_ranks(backend: Group) -> int:
    """Return how many ranks are active or wait in `join_group`."""
    return int(_runtime.shim().Members(backend).reachable())


def get_peer_state(backend: Group, ranks: Iterable[int]) -> list[bool]:
    """Return for each rank whether it is active or waits in `join_group`.

    Members that poll a rank once in each step of a loop of collectives, from its loss on, get the
    same answer in the same step.
    """
    return list(_runtime.shim().Members(backend).peer_state(list(ranks)))


def activate_ranks(backend: Group, ranks: Iterable[int]) -> ProposalResponse:
    """Make ranks that wait in `join_group` members, from this rank's next call on.

    One caller is enough, and all may call. A rank that does not wait yet is waited for, bounded.
    """
    return _propose(backend, ranks, activates=True)


def deactivate_ranks(backend: Group, ranks: Iterable[int]) -> ProposalResponse:
    """Take ranks out, from this rank's next call on. A rank may name itself."""
    return _propose(backend, ranks, activates=False)


def _propose(backend: Group, ranks: Iterable[int], *, activates: bool) -> ProposalResponse:
    rejection, epoch, dropped = _runtime.shim().Members(backend).change(activates, list(ranks))
    applied = ProposalStatus.AppliedWithDroppedRanks if dropped else ProposalStatus.Applied
    return ProposalResponse(
        ProposalStatus.Rejected if rejection else applied, epoch, dropped, rejection or ""
    )


def join_group(backend: Group) -> None:
    """Block until a member activates this rank, which is a joiner or was evicted or deactivated."""
    _runtime.shim().Members(backend).join()


def extend_group_size_to(backend: Group, size: int) -> None:
    """Check that the group has that many slots. All slots of its capacity are available from the start."""
    _runtime.shim().Members(backend).reserve(size)


def sync_after_failure(backend: Group) -> SyncAfterFailureResponse:
    """Bring this rank's mask and world size up to the agreed view."""
    rejection, changed = _runtime.shim().Members(backend).sync()
    synced = SyncAfterFailureStatus.Reconciled if changed else SyncAfterFailureStatus.NoPending
    return SyncAfterFailureResponse(SyncAfterFailureStatus.Rejected if rejection else synced, rejection or "")


def get_local_success(work: dist.Work) -> bool:
    """Wait for a call, and return whether it neither lost a rank nor failed."""
    return bool(_runtime.shim().report(work)[0])


def get_failed_ranks_hint(work: dist.Work) -> torch.Tensor:
    """Wait for a call, and return a CPU int32 tensor over the capacity, with 1 for each rank that it lost."""
    lost: torch.Tensor = _runtime.shim().report(work)[1]
    return lost
