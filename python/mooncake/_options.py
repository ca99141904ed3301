"""The `pg_options` of a group whose ranks may come and go."""

import operator
from typing import Any, overload

import torch


class MooncakeBackendOptions:
    """Reserves room in a group or makes it a joiner's. Its calls do not raise when they lose a rank."""

    active_ranks: torch.Tensor | None
    """The caller's int32 tensor, on any device, in which the group keeps its mask."""
    max_group_size: int
    """The group's capacity. It is at least the group's size."""
    is_extension: bool
    """Makes the group local to this rank until `join_group`."""
    auto_deactivate_on_failure: bool
    """If false, a lost rank stays active, and every call reports it, until `deactivate_ranks`."""
    auto_sync_on_failure: bool
    """If false, a lost rank stays in this rank's mask until `sync_after_failure`."""

    @overload
    def __init__(
        self,
        max_group_size: int = ...,
        is_extension: bool = ...,
        auto_deactivate_on_failure: bool = ...,
        auto_sync_on_failure: bool = ...,
        *,
        max_world_size: int = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        active_ranks: torch.Tensor,
        is_extension: bool = ...,
        max_group_size: int = ...,
        *,
        max_world_size: int = ...,
        auto_deactivate_on_failure: bool = ...,
        auto_sync_on_failure: bool = ...,
    ) -> None: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "max_world_size" in kwargs:
            if "max_group_size" in kwargs:
                raise TypeError("max_world_size is another name for max_group_size: give only one")
            kwargs["max_group_size"] = kwargs.pop("max_world_size")
        if "active_ranks" in kwargs or (args and isinstance(args[0], torch.Tensor)):
            self._with_mask(*args, **kwargs)
        else:
            self._with_capacity(*args, **kwargs)

    def _with_capacity(
        self,
        max_group_size: int = 0,
        is_extension: bool = False,
        auto_deactivate_on_failure: bool = True,
        auto_sync_on_failure: bool = True,
    ) -> None:
        self.active_ranks = None
        self.max_group_size = operator.index(max_group_size)
        self.is_extension = bool(is_extension)
        self.auto_deactivate_on_failure = bool(auto_deactivate_on_failure)
        self.auto_sync_on_failure = bool(auto_sync_on_failure)

    def _with_mask(
        self, active_ranks: torch.Tensor, is_extension: bool = False, max_group_size: int = 0, **flags: bool
    ) -> None:
        if not isinstance(active_ranks, torch.Tensor):
            raise TypeError(f"active_ranks must be a tensor, not {type(active_ranks).__qualname__}")
        if active_ranks.dtype != torch.int32 or active_ranks.dim() != 1 or not active_ranks.is_contiguous():
            raise ValueError(
                f"active_ranks must be a contiguous int32 vector, not {active_ranks.dtype} "
                f"of shape {list(active_ranks.shape)} and strides {active_ranks.stride()}"
            )
        self._with_capacity(max_group_size, is_extension, **flags)
        self.active_ranks = active_ranks

    @property
    def max_world_size(self) -> int:
        """Another name for `max_group_size`."""
        return self.max_group_size

    @max_world_size.setter
    def max_world_size(self, size: int) -> None:
        self.max_group_size = size

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"MooncakeBackendOptions({fields})"
