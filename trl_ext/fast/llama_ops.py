"""The parts of a Llama layer, each as one step for autograd that keeps little for its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_layers import compute_dtype, linear


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Llama's norm, rounded once for the linear layers that follow."""
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps).to(compute_dtype(weight))


def stacked(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`torch.cat(weights).to(dtype)`, reading each weight once."""
    sizes = [len(weight) for weight in weights]
    stack = weights[0].new_empty(sum(sizes), *weights[0].shape[1:], dtype=dtype)
    for part, weight in zip(stack.split(sizes), weights, strict=True):
        part.copy_(weight.detach())
    return stack


class NormedProjection(torch.autograd.Function):
    """The norm of (tokens, H) `x`, through several linear layers at once. With no `weights`, just the norm.

    It keeps only the normalised `x`, in the precision of the products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, bias: Tensor | None, *weights: Tensor) -> Tensor:
        x = x.float()
        scale = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(x.size(1)).add_(eps).rsqrt_()
        unit, dtype = x * scale, compute_dtype(gain)
        ctx.save_for_backward(unit.to(dtype, copy=True), scale, gain, *weights)
        normed = unit.mul_(gain).to(dtype)
        return linear(normed, stacked(list(weights), dtype), bias) if weights else normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, gain, *weights = ctx.saved_tensors
        _, needs_gain, _, needs_bias, *needs_weights = ctx.needs_input_grad
        grad, unit = grads[0], unit.float()
        grad_bias = grad.sum(dim=0, dtype=torch.float32) if needs_bias else None
        grad_weights: Any = [None] * len(weights)
        if any(needs_weights):
            grad_weights = linear(grad.T, (unit * gain).to(grad.dtype).T).split([len(weight) for weight in weights])
        grad_normed = linear(grad, stacked(weights, grad.dtype).T).float() if weights else grad.to(unit, copy=True)
        products = grad_normed * unit
        grad_gain = products.sum(dim=0) if needs_gain else None
        # The norm ignores the length of `x`, so the part of the gradient that lies along `x` comes off.
        along = products.mul_(gain).mean(dim=1, keepdim=True)
        grad_x = grad_normed.mul_(gain).addcmul_(unit, along, value=-1).mul_(scale)
        return grad_x, grad_gain, None, grad_bias, *grad_weights


def _rotate(x: Tensor, angles: tuple[Tensor, Tensor], sign: int) -> Tensor:
    cos, sin = angles
    wide = x.to(cos.dtype)
    turned = wide * cos
    (first, second), (turned_first, turned_second) = wide.chunk(2, dim=-1), turned.chunk(2, dim=-1)
    turned_first.addcmul_(second, sin, value=-sign)
    turned_second.addcmul_(first, sin, value=sign)
    return turned.to(x.dtype)


class Rotation(torch.autograd.Function):
    """Rotary embedding of (tokens, heads, D) `x`, given transformers' (1, tokens, D) `cos` and `sin`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos.transpose(0, 1), sin.transpose(0, 1)[..., : x.size(-1) // 2]
        return _rotate(x, ctx.angles, sign=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(grads[0], ctx.angles, sign=-1), None, None


class GatedOutput(torch.autograd.Function):
    """down(silu(gate) * up), for `gate` and `up` side by side. It keeps those, and nothing made from them."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate_up, weight)
        gate, up = gate_up.chunk(2, dim=1)
        return linear(F.silu(gate).mul_(up), weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, weight = ctx.saved_tensors
        _, needs_weight, needs_bias = ctx.needs_input_grad
        grad_gate_up = torch.empty_like(gate_up)
        (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=1), grad_gate_up.chunk(2, dim=1)
        opened, grad_product = F.silu(gate), linear(grads[0], weight.T)
        torch.mul(grad_product, opened, out=grad_up)
        torch.ops.aten.silu_backward(grad_product.mul_(up), gate, grad_input=grad_gate)
        grad_weight = linear(grads[0].T, opened.mul_(up).T) if needs_weight else None
        return grad_gate_up, grad_weight, grads[0].sum(dim=0, dtype=torch.float32) if needs_bias else None
