"""Attention on a CPU. torch's kernel skips no masked block below 512 keys, and its bfloat16 backward pass is slow."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 128


def _runs(query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Runs of queries, each with the keys up to its last position, and the mask to add to its scores."""
    length, shared = query.size(2), key.size(2) - query.size(2)
    for first in range(0, length, _QUERIES_AT_ONCE):
        last = min(first + _QUERIES_AT_ONCE, length)
        if mask is None:
            yield slice(first, last), slice(last), torch.full((1, 1, last - first, last), -torch.inf).triu_(first + 1)
        else:
            yield (
                slice(first, last),
                slice(shared + last),
                torch.where(mask[..., first:last, : shared + last], 0.0, -torch.inf),
            )


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """Fold the query heads that share a key head into the length axis."""
    return x.reshape(len(x), key.size(1), -1, x.size(-1))


def _weights(run: Tensor, key: Tensor, bias: Tensor, scale: float) -> Tensor:
    # Scores can be far too large for bfloat16's three digits.
    with torch.autocast("cpu", enabled=False):
        scores = (run.float() * scale) @ key.float().mT
    scores.unflatten(2, (-1, bias.size(2))).add_(bias[:, :, None])
    return scores.softmax(dim=-1)


class CpuAttention(torch.autograd.Function):
    """Causal attention whose queries are the last of its keys. It keeps only its inputs and what it dropped."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        outputs, kept = [], []
        for queries, keys, bias in _runs(query, key, mask):
            run, run_key, run_value = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            if dropout:
                weights = _weights(_grouped(run, key), run_key, bias, scale)
                kept.append(torch.rand_like(weights) >= dropout)
                output = (weights.mul_(kept[-1]).div_(1 - dropout).to(value.dtype) @ run_value).view_as(run)
            else:
                output = F.scaled_dot_product_attention(
                    run, run_key, run_value, bias.to(query.dtype), scale=scale, enable_gqa=True
                )
            outputs.append(output.transpose(1, 2))
        ctx.save_for_backward(query, key, value, mask, *kept)
        ctx.scale, ctx.dropout = scale, dropout
        return torch.cat(outputs, dim=1).transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, *kept = ctx.saved_tensors
        key, value = key.contiguous(), value.contiguous()
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros(key.shape), torch.zeros(value.shape)
        for queries, keys, bias in _runs(query, key, mask):
            run, grad_output = _grouped(query[:, :, queries], key), _grouped(grads[0][:, :, queries], key)
            used = weights = _weights(run, key[:, :, keys], bias, ctx.scale)
            grad_weights = (grad_output @ value[:, :, keys].mT).float()
            if ctx.dropout:
                survival = kept.pop(0) / (1 - ctx.dropout)
                used, grad_weights = weights * survival, grad_weights.mul_(survival)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype).to(query.dtype)
            grad_query[:, :, queries] = (grad_scores @ key[:, :, keys]).view_as(query[:, :, queries])
            grad_key[:, :, keys] += grad_scores.mT @ run
            grad_value[:, :, keys] += used.to(value.dtype).mT @ grad_output
        return grad_query * ctx.scale, grad_key * ctx.scale, grad_value, None, None, None
