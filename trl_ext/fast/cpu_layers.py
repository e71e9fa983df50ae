"""Forward passes for the commonest layers that compute the same on a CPU with less time and memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .gradients import gradient_to_add_to


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a product with `weight` runs here and now."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def has_onednn(x: Tensor) -> bool:
    if x.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if x.dtype == torch.bfloat16 else x.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`, without autograd."""
    weight, bias = weight.detach().to(x.dtype), None if bias is None else bias.detach().to(x.dtype)
    # torch gives float32 to MKL, which runs at half oneDNN's speed on AMD processors.
    if x.dtype == torch.float32 and x.numel() > 2**14 and has_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """Casts the weight again on the way back. Autocast would hold a second copy of the model until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad, rows = grads[0], grads[0].flatten(0, -2)
        grad_weight = None
        if needs_weight:
            # In the weight's own memory order, or adding it to the gradient would transpose it.
            x = x.flatten(0, -2)
            grad_weight = linear(rows.T, x.T) if weight.is_contiguous() else linear(x.T, rows.T).T
        grad_x = linear(grad, weight.T) if needs_x else None
        return grad_x, grad_weight, rows.sum(dim=0, dtype=torch.float32) if needs_bias else None


def matrix(layer: nn.Linear | Conv1D) -> Tensor:
    """The (outputs, inputs) weight of an `nn.Linear`, or of GPT-2's transposed `Conv1D`."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def lean_linear(layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    if not x.is_cpu or x.dim() < 2:
        return type(layer).forward(layer, x)
    return _Linear.apply(x.to(compute_dtype(layer.weight)), matrix(layer), layer.bias)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids, ctx.table, ctx.padding_id = ids, table, padding_id
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradient, handed_back = gradient_to_add_to(ctx.table)
        learns = ctx.ids != (-1 if ctx.padding_id is None else ctx.padding_id)
        gradient.index_add_(0, ctx.ids[learns], grads[0][learns])
        return None, handed_back, None


def lean_embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if not ids.is_cpu or layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
        return type(layer).forward(layer, ids)
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)
