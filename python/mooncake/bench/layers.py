"""Dispatch and combine as workloads. Both sides allocate their outputs in each call."""

import abc
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mooncake.bench import gloo_ep
from mooncake.bench.workload import Workload, from_bytes
from mooncake.mooncake_ep_buffer import Buffer

_NO_TIMEOUT = -1


class Layer(abc.ABC):
    def __init__(self, shape: dict[str, Any], raw: bytearray, group: dist.ProcessGroup, device: torch.device):
        self.shape, self.group = shape, group
        tokens, top_k, hidden = shape["tokens"], shape["top_k"], shape["hidden"]
        sizes = [8 * tokens * top_k, 4 * tokens * top_k, 2 * tokens * hidden]
        ids, weights, x, results = from_bytes(raw, torch.uint8, device).split([*sizes, len(raw) - sum(sizes)])
        self.ids = ids.clone().view(torch.int64).view(tokens, top_k)
        self.weights = weights.clone().view(torch.float32).view(tokens, top_k)
        self.x = x.clone().view(torch.bfloat16).view(tokens, hidden)
        self.results = results.clone().view(torch.bfloat16).view(-1, hidden)
        self.sums: list[Tensor] = []

    @abc.abstractmethod
    def dispatch(self) -> None: ...

    @abc.abstractmethod
    def combine(self) -> None: ...

    @abc.abstractmethod
    def received(self) -> list[Tensor]:
        """Return the counts, the packed rows and their scales."""

    def workload(self, operation: str) -> Workload:
        reset = self.sums.clear
        if operation == "dispatch":
            return Workload(self.dispatch, reset, self.received)
        if operation == "combine":
            return Workload(self.combine, reset, lambda: self.sums)
        return Workload(lambda: (self.dispatch(), self.combine()), reset, lambda: self.received() + self.sums)


class GlooLayer(Layer):
    def workload(self, operation: str) -> Workload:
        self.dispatch()
        work = super().workload(operation)
        work.instead = "plain PyTorch over all_to_all_single (mooncake.bench.gloo_ep)"
        return work

    def dispatch(self) -> None:
        experts, fp8 = self.shape["experts"], self.shape["fp8"]
        self.got = gloo_ep.dispatch(self.x, self.ids, self.weights, experts, self.group, fp8)

    def combine(self) -> None:
        self.sums[:] = [gloo_ep.combine(self.results, self.got, self.group)]

    def received(self) -> list[Tensor]:
        return [self.got.counts.int(), self.got.rows, *([] if self.got.scales is None else [self.got.scales])]


class MooncakeLayer(Layer):
    def workload(self, operation: str) -> Workload:
        room, hidden, experts = self.shape["max_tokens"], self.shape["hidden"], self.shape["experts"]
        size = self.group.size()
        self.buffer = Buffer(self.group, Buffer.get_ep_buffer_size_hint(room, hidden, size, experts))
        self.dispatch()
        self.filled = torch.arange(size * room, device=self.x.device) < self.counts[:, None]
        if not self.shape["zero_copy"]:
            self.padded = self.x.new_empty(*self.filled.shape, hidden)
        for _ in range(2):  # with zero copy, two areas take turns
            self._combine_input()[self.filled] = self.results
            self.combine()
        return super().workload(operation)

    def dispatch(self) -> None:
        # As in a model, the last layer's rows are freed before the next are made.
        self.rows: Any = None
        shape = self.shape
        self.rows, self.counts, self.handle, _, _ = self.buffer.dispatch(
            self.x, self.ids, None, shape["max_tokens"], shape["experts"], _NO_TIMEOUT, use_fp8=shape["fp8"]
        )

    def _combine_input(self) -> Tensor:
        return self.buffer.get_next_combine_buffer(self.handle) if self.shape["zero_copy"] else self.padded

    def combine(self) -> None:
        x, zero_copy = self._combine_input(), self.shape["zero_copy"]
        combined = self.buffer.combine(x, self.ids, self.weights, None, _NO_TIMEOUT, self.handle, zero_copy)
        self.sums[:] = combined[:1]

    def received(self) -> list[Tensor]:
        rows, *scales = self.rows if self.shape["fp8"] else [self.rows]
        return [self.counts, *(padded[self.filled] for padded in (rows.view(torch.uint8), *scales))]
