"""The decoder layer of Llama and its kin, in fewer operations and with less kept for the backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer
from transformers.activations import SiLUActivation

from ..models.internals import checkpointed
from ..models.stock import is_stock, is_stock_linear
from .architectures import is_llama_layer
from .attention import Attention, Layout
from .llama_ops import GatedOutput, NormedProjection, Rotation, rms_norm


def fuse_llama_layers(model: nn.Module) -> None:
    """Send through `_fused` each call of a layer that carries a layout. Every other call stays as it was."""
    for layer in model.modules():
        if is_llama_layer(layer) and is_stock(layer):
            vars(layer).setdefault("forward", partial(_forward, layer))


def joined_projections(model: nn.Module) -> Iterator[tuple[Any, list[nn.Linear]]]:
    """Each norm in the fused layers of `model`, with the linear layers that run as one after it."""
    for layer in model.modules():
        if getattr(layer.forward, "func", None) is _forward and _can_fuse(layer):
            yield from ((norm, linears) for norm, linears in _projections(layer) if all(map(is_stock_linear, linears)))


def joined_bias(linears: list[nn.Linear]) -> Tensor | None:
    return None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])


def _can_fuse(layer: GradientCheckpointingLayer) -> bool:
    """Fusing goes round the layer's parts, which must therefore be stock, and of the layer's own family."""
    is_own = (type(part).__module__ == type(layer).__module__ and is_stock(part) for part in layer.children())
    return all(is_own) and type(act := layer.mlp.act_fn) in (nn.SiLU, SiLUActivation) and is_stock(act)


def _projections(layer: GradientCheckpointingLayer) -> list[tuple[Any, list[nn.Linear]]]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
        (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
    ]


def _forward(layer: GradientCheckpointingLayer, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if "row_layout" not in kwargs or not _can_fuse(layer):
        return type(layer).forward(layer, hidden, *args, **kwargs)
    fused = partial(_fused, layer, kwargs["position_embeddings"], kwargs["row_layout"])
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return checkpointed(layer, fused, hidden)
    return fused(hidden)


def _fused(layer: GradientCheckpointingLayer, angles: tuple[Tensor, Tensor], layout: Layout, hidden: Tensor) -> Tensor:
    to_heads, to_gate_up = _projections(layer)
    x, multiplier = hidden.squeeze(0), getattr(layer, "residual_multiplier", 1.0)
    x = x.add(_attend(layer.self_attn, _project(x, *to_heads), angles, layout), alpha=multiplier)
    x = x.add(_gated_output(_project(x, *to_gate_up), layer.mlp.down_proj), alpha=multiplier)
    return x.unsqueeze(0)


def _project(x: Tensor, norm: Any, linears: list[nn.Linear]) -> Tensor:
    """The outputs of `linears` for the `norm` of `x`, side by side."""
    if fixed := vars(norm).get("fixed_projection"):
        return fixed(rms_norm(x, norm.weight, norm.variance_epsilon))
    project = partial(NormedProjection.apply, x, norm.weight, norm.variance_epsilon)
    if all(map(is_stock_linear, linears)):
        return project(joined_bias(linears), *(linear.weight for linear in linears))
    normed = project(None)
    return torch.cat([linear(normed[None]).squeeze(0).to(normed.dtype) for linear in linears], dim=1)


def _attend(module: Any, projected: Tensor, angles: tuple[Tensor, Tensor], layout: Layout) -> Tensor:
    heads = [module.config.num_attention_heads, module.config.num_key_value_heads]
    query_key, value = projected.unflatten(1, (-1, module.head_dim)).split([sum(heads), heads[1]], dim=1)
    if "q_norm" in module._modules:
        query, key = query_key.split(heads, dim=1)
        query_key = torch.cat([module.q_norm(query), module.k_norm(key)], dim=1)
    if vars(module).get("use_rope", True):
        query_key = Rotation.apply(query_key, *angles)
    # Only Mistral takes its window from the config. A Llama config may hold one that the model ignores.
    window = vars(module.config if type(module).__name__ == "MistralAttention" else module).get("sliding_window")
    dropout = module.attention_dropout if module.training else 0.0
    attention = Attention(module.layer_idx, module.scaling, window, None, dropout)
    query, key = query_key.to(value.dtype).split(heads, dim=1)
    return module.o_proj(layout.attend(attention, query, key, value).flatten(1)[None]).squeeze(0)


def _gated_output(gate_up: Tensor, down: nn.Linear) -> Tensor:
    if torch.is_grad_enabled() and is_stock_linear(down):
        return GatedOutput.apply(gate_up, down.weight, down.bias)
    gate, up = gate_up[None].chunk(2, dim=-1)
    return down(F.silu(gate) * up).squeeze(0)
