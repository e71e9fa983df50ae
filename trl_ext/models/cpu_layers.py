"""Forward passes for the commonest layers that compute the same on a CPU with less time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_in_place = ContextVar("in_place", default=False)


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


def matrix(layer: Any) -> Tensor:
    """The (outputs, inputs) weight of an `nn.Linear`, or of GPT-2's transposed `Conv1D`."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def lean_linear(layer: Any, x: Tensor) -> Tensor:
    if not x.is_cpu or x.dim() < 2:
        return type(layer).forward(layer, x)
    return _Linear.apply(x.to(compute_dtype(layer.weight)), matrix(layer), layer.bias)


class _GatedOutput(torch.autograd.Function):
    """down(silu(gate) * up). It keeps `gate` and `up`, and not the two tensors of their size made from them."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        opened, grad_product = F.silu(gate), linear(grads[0], weight.T)
        grad_weight = (
            linear(grads[0].flatten(0, -2).T, (opened * up).flatten(0, -2).T) if ctx.needs_input_grad[2] else None
        )
        return torch.ops.aten.silu_backward(grad_product * up, gate), opened.mul_(grad_product), grad_weight


def lean_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Llama's feed-forward block."""
    down = mlp.down_proj
    if not (
        x.is_cpu
        and torch.is_grad_enabled()
        and type(down) is nn.Linear
        and down.bias is None
        and mlp.config.hidden_act == "silu"
    ):
        return type(mlp).forward(mlp, x)
    dtype = compute_dtype(down.weight)
    return _GatedOutput.apply(mlp.gate_proj(x).to(dtype), mlp.up_proj(x).to(dtype), down.weight)


@contextmanager
def adding_gradients_in_place() -> Iterator[None]:
    """Let backward passes add straight to the `.grad` of vocabulary-sized tables.

    Autograd would build another table for each use in each pass. DDP, though, must see every addition.
    """
    token = _in_place.set(not torch.distributed.is_initialized())
    try:
        yield
    finally:
        _in_place.reset(token)


def gradient_to_add_to(table: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where a backward pass sums the gradient of `table`, and what it then hands to autograd."""
    if not (table.is_leaf and _in_place.get()):
        return (gradient := torch.zeros_like(table)), gradient
    if table.grad is None:
        table.grad = torch.zeros_like(table)
    return table.grad, None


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
    return _Embedding.apply(ids, layer.weight, layer.padding_idx) if ids.is_cpu else type(layer).forward(layer, ids)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.size(-1) + eps).rsqrt_()
    return (x * scale).mul_(weight).to(dtype), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        normed, scale = _rms_norm(x, weight, eps, dtype)
        ctx.save_for_backward(x, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grads[0].float(), [True, ctx.needs_input_grad[1], False]
        # Layer norm's kernel with a mean of 0 gives all but the term by which it accounts for taking the mean off.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_x.add_(scale * (grad @ weight)[..., None] / len(weight)), grad_weight, None, None


class LeanRMSNorm(nn.Module):
    """Llama's norm, for use ahead of linear layers. It rounds its result once, where autocast would for each of them.

    A module and not a patched `forward`, which transformers would reset on every switch to training or evaluation.
    """

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or not x.dtype == self.weight.dtype == torch.float32:
            return self.weight * F.rms_norm(x.float(), self.weight.shape, eps=self.variance_epsilon).to(x.dtype)
        inputs = (x, self.weight, self.variance_epsilon, compute_dtype(self.weight))
        return _RMSNorm.apply(*inputs) if torch.is_grad_enabled() else _rms_norm(*inputs)[0]
