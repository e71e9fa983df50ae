"""Attention for packed rows on a CPU. torch's kernel there skips no masked block, and is slow in bfloat16.

Packed rows form a tree, stored depth first. A run of consecutive tokens can therefore see only itself and the ancestors
of its first token, however many rows it spans.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rounding import round_up
from .attention import Attention, additive

# oneDNN compiles a kernel for each shape, so runs come in few shapes.
_ROUND_TO = 32
_RUN_SIZES = (64, 96, 128)
# A run's calls cost about as much as this many pairs of a query and a key.
_RUN_OVERHEAD = 4096


@dataclass
class _Run:
    queries: slice
    keys: Tensor  # (keys,) slots
    bias: Tensor  # (queries, 1, last keys), -inf where a query may not look. Every query sees the keys before those


class TreeRuns:
    """Attends tokens at `positions`, of which each row holds its `slots`."""

    def __init__(self, slots: list[np.ndarray], positions: np.ndarray) -> None:
        self._positions = positions
        # The tokens that descend from a token lie between it and its last descendant.
        self._last_descendant = np.arange(len(positions))
        for row in filter(len, slots):
            self._last_descendant[row] = np.maximum(self._last_descendant[row], row[-1])
        self._runs: dict[int | None, list[_Run]] = {}

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if attention.window not in self._runs:
            window = attention.window or len(query)
            self._runs[attention.window] = [self._run(*cut, window) for cut in pairwise(_cuts(self._positions))]
        return _TreeAttention.apply(query, key, value, self._runs[attention.window], attention)

    def _run(self, first: int, stop: int, window: int) -> _Run:
        queries, keys = np.arange(first, stop)[:, None], np.flatnonzero(self._last_descendant[:stop] >= first)
        visible = (keys <= queries) & (queries <= self._last_descendant[keys])
        visible &= self._positions[queries] - self._positions[keys] < window
        keys, visible = keys[seen := visible.any(axis=0)], visible[:, seen]
        padding = (0, round_up(len(keys), _ROUND_TO) - len(keys))
        visible = np.pad(visible, ((0, 0), padding))
        seen_by_all = int(visible.all(axis=0).argmin())
        bias = additive(torch.from_numpy(visible[:, None, seen_by_all:]), torch.float32)
        return _Run(slice(first, stop), torch.from_numpy(np.pad(keys, padding, mode="edge")), bias)


def _cuts(positions: np.ndarray) -> list[int]:
    """Where runs begin and end, for the least work. A run that starts at position p has p keys besides its own."""
    total = len(positions)
    cost, best_stop = {total: 0}, {}
    for first in reversed(range(0, total, _ROUND_TO)):
        stops = (min(first + size, total) for size in _RUN_SIZES)
        cost[first], best_stop[first] = min(
            (_RUN_OVERHEAD + (stop - first) * (int(positions[first]) + stop - first) + cost[stop], stop)
            for stop in stops
        )
    cuts = [0]
    while cuts[-1] < total:
        cuts.append(best_stop[cuts[-1]])
    return cuts


@contextmanager
def _float32_sums_of(dtype: torch.dtype) -> Iterator[None]:
    """Scores can be far too large for bfloat16's three digits, so their product is taken in float32.

    Saying that its factors are bfloat16 numbers hands it to oneDNN, which is twice as quick as MKL on AMD processors.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if dtype == torch.bfloat16 else before
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """View (tokens, heads, D) as (key heads, tokens, heads that share each, D)."""
    return x.unflatten(1, (key_heads, -1)).transpose(0, 1)


def _weights(query: Tensor, key: Tensor, run: _Run, attention: Attention) -> tuple[Tensor, Tensor | None]:
    """A run's (key heads, queries x heads that share each, keys) attention weights, and the slope of any soft cap."""
    scale, slope = attention.scale / (attention.softcap or 1), None
    scores = query.new_empty(*query.shape[:2], key.size(1), dtype=torch.float32)
    scores.baddbmm_(query.float(), key.float().mT, beta=0, alpha=scale)
    if attention.softcap is not None:
        slope = 1 - scores.tanh_().square()
        scores *= attention.softcap
    scores.unflatten(1, (len(run.bias), -1))[..., -run.bias.size(2) :].add_(run.bias)
    return scores.softmax(dim=-1), slope


class _TreeAttention(torch.autograd.Function):
    """It keeps only its inputs and what survived dropout."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: list[_Run], attention: Attention) -> Tensor:
        output, survivors = query.new_empty(query.shape), []
        queries, outputs = _by_key_head(query, key.size(1)).contiguous(), _by_key_head(output, key.size(1))
        keys_values = torch.cat([key.transpose(0, 1), value.transpose(0, 1)]).contiguous()
        with _float32_sums_of(query.dtype):
            for run in runs:
                run_key, run_value = keys_values.index_select(1, run.keys).chunk(2)
                weights, _ = _weights(queries[:, run.queries].flatten(1, 2), run_key, run, attention)
                survivors.append(torch.rand_like(weights) >= attention.dropout if attention.dropout else None)
                used, run_output = _dropped(weights, survivors[-1], attention), outputs[:, run.queries]
                run_output.copy_(torch.bmm(used.to(value.dtype), run_value).view_as(run_output))
        ctx.save_for_backward(queries, keys_values, *survivors)
        ctx.runs, ctx.attention = runs, attention
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys_values, *all_survivors), attention = ctx.saved_tensors, ctx.attention
        grad_query, grad_keys_values = queries.new_empty(grads[0].shape), torch.zeros(keys_values.shape)
        grad_outputs, grad_queries = (_by_key_head(x, len(queries)) for x in (grads[0], grad_query))
        with _float32_sums_of(dtype := queries.dtype):
            for run, survivors in zip(ctx.runs, all_survivors, strict=True):
                query, grad_output = (x[:, run.queries].contiguous().flatten(1, 2) for x in (queries, grad_outputs))
                key, value = keys_values.index_select(1, run.keys).chunk(2)
                weights, slope = _weights(query, key, run, attention)
                grad_weights = _dropped(torch.bmm(grad_output, value.mT).float(), survivors, attention)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                grad_scores = (grad_scores if slope is None else grad_scores.mul_(slope)).to(dtype)
                run_grad_query = grad_queries[:, run.queries]
                run_grad_query.copy_(torch.bmm(grad_scores, key).view_as(run_grad_query))
                grad_key = torch.bmm(grad_scores.mT, query)
                grad_value = torch.bmm(_dropped(weights, survivors, attention).to(dtype).mT, grad_output)
                grad_keys_values.index_add_(1, run.keys, torch.cat([grad_key, grad_value]).float())
        grad_key, grad_value = grad_keys_values.transpose(0, 1).chunk(2, dim=1)
        return grad_query.mul_(attention.scale), grad_key.mul_(attention.scale), grad_value, None, None


def _dropped(x: Tensor, survivors: Tensor | None, attention: Attention) -> Tensor:
    return x if survivors is None else x * survivors / (1 - attention.dropout)
