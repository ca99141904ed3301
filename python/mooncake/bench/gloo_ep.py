"""Dispatch and combine in plain PyTorch, over Gloo's `all_to_all_single`: the peer for CPU tensors.

A token crosses to a rank once, however many of that rank's experts it picked, and one weighted sum
comes back. Rows are packed, not padded: by expert, then source rank, then token.

    got = dispatch(x, topk_idx, topk_weights, num_experts, group)
    results = torch.cat([expert(rows) for expert, rows in zip(experts, got.rows.split(got.counts.tolist()))])
    y = combine(results, got, group)
"""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

CHANNELS_PER_SCALE = 128
_LARGEST_FP8 = 448.0


@dataclasses.dataclass
class _Sums:
    """Groups of rows to add up: `rows` lists them group after group, and `starts` has each group's first."""

    rows: Tensor
    starts: Tensor
    weights: Tensor | None = None

    def of(self, table: Tensor) -> Tensor:
        # This gathers, weights and adds in one pass.
        weights = None if self.weights is None else self.weights.to(table.dtype)
        return embedding_bag(self.rows, table, self.starts, mode="sum", per_sample_weights=weights)


@dataclasses.dataclass
class Dispatched:
    """What a rank's experts received, and the way back."""

    rows: Tensor  # [N, H], bfloat16 or float8_e4m3fn
    scales: Tensor | None  # float32 [N, H / 128], with fp8
    counts: Tensor  # the rows of each local expert
    sent: list[int]
    received: list[int]
    over_experts: _Sums
    over_ranks: _Sums


def dispatch(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    group: dist.ProcessGroup,
    use_fp8: bool = False,
) -> Dispatched:
    """Send bfloat16 x [T, H] to the experts in topk_idx [T, K], where -1 means none. Ranks share K."""
    local = num_experts // group.size()
    goes_to = (topk_idx // local == torch.arange(group.size(), device="cpu")[:, None, None]).any(2)
    sent_tokens = goes_to.nonzero()[:, 1]
    sent = goes_to.sum(1)
    received = torch.empty_like(sent)
    counted = dist.all_to_all_single(received, sent, group=group, async_op=True)

    # One message carries all that is known of a token, since each costs a round.
    fields = [topk_idx.int(), topk_weights.float(), *(_quantized(x) if use_fp8 else [x])]
    words = [field.contiguous().view(torch.int32) for field in fields]
    outgoing = torch.cat(words, 1).index_select(0, sent_tokens)
    assert counted is not None
    counted.wait()
    incoming = outgoing.new_empty(int(received.sum()), outgoing.shape[1])
    dist.all_to_all_single(incoming, outgoing, received.tolist(), sent.tolist(), group=group)
    ids, weights, *payload = incoming.split([field.shape[1] for field in words], 1)

    ids = ids - group.rank() * local
    is_local = (ids >= 0) & (ids < local)
    experts = ids[is_local]
    by_expert = experts.argsort(stable=True)
    sources = is_local.nonzero()[:, 0][by_expert]
    rows, *scales = (field.index_select(0, sources) for field in payload)
    return Dispatched(
        rows=rows.view(fields[2].dtype),
        scales=scales[0].view(torch.float32) if use_fp8 else None,
        counts=experts.bincount(minlength=local),
        sent=sent.tolist(),
        received=received.tolist(),
        over_experts=_Sums(by_expert.argsort(), _starts(is_local), weights.view(torch.float32)[is_local]),
        over_ranks=_Sums(sent_tokens.argsort(stable=True), _starts(goes_to.T)),
    )


def combine(results: Tensor, dispatched: Dispatched, group: dist.ProcessGroup) -> Tensor:
    """Return each token's weighted sum [T, H] of the experts' results, which are laid out as their rows."""
    outgoing = dispatched.over_experts.of(results)
    incoming = outgoing.new_empty(sum(dispatched.sent), outgoing.shape[1])
    dist.all_to_all_single(incoming, outgoing, dispatched.sent, dispatched.received, group=group)
    return dispatched.over_ranks.of(incoming)


def _quantized(x: Tensor) -> list[Tensor]:
    groups = x.unflatten(1, (-1, CHANNELS_PER_SCALE))
    largest = groups.abs().amax(2, keepdim=True).float().clamp_(min=1e-4)
    values = groups.float().mul_(torch.full_like(largest, _LARGEST_FP8) / largest)
    return [values.to(torch.float8_e4m3fn).flatten(1), largest.flatten(1) * (1 / _LARGEST_FP8)]


def _starts(members: Tensor) -> Tensor:
    sizes = members.sum(1)
    return sizes.cumsum(0) - sizes
