"""Making a model fit to train, or to serve frozen."""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from ..overrides import ConfigView
from .backbone import Model
from .stock import is_stock_linear

_NOISE_SETTING = re.compile("dropout|pdrop|layerdrop|drop_path|jitter")


def _zeroed_noise(holder: object) -> dict[str, float]:
    return {
        name: 0.0
        for name, value in vars(holder).items()
        if isinstance(value, float) and value and _NOISE_SETTING.search(name)
    }


def disable_dropout(model: nn.Module) -> None:
    """Switch off dropout and router noise, whether held as a module, a float or a config entry.

    The model's own config is left alone, so that it is saved as the user wrote it.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        vars(module).update(_zeroed_noise(module))
        config = vars(module).get("config")
        if config is not None and not isinstance(module, PreTrainedModel) and (zeroed := _zeroed_noise(config)):
            vars(module)["config"] = ConfigView(config, **zeroed)


def _own(weight: torch.Tensor, dtype: torch.dtype) -> None:
    """Cast `weight`. Copy it if it is mapped from a file, which it would hold in memory and may misalign."""
    weight.data = weight.data.to(dtype, copy=weight.is_cpu and not weight.untyped_storage().resizable())


def keep_updates_exact(model: nn.Module) -> None:
    """Make sure that gradients arrive, and that small updates do not round away."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            _own(parameter, torch.float32)
    for module in model.modules():
        # bitsandbytes would repack 4-bit weights for inference, after which they pass no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def run_head_in_float32(model: Model) -> None:
    """Make the output layer compute in float32, with whatever adapter or patch it has."""
    layer, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    dtype = embeddings.weight.dtype
    layer.float()
    if embeddings.weight.dtype != dtype:  # they are tied
        embeddings.register_forward_hook(partial(_cast_output, dtype))
    forward = partial(_in_float32, layer, layer.forward)
    vars(forward)["beneath"] = vars(layer).get("forward")
    vars(layer)["forward"] = forward


def _cast_output(dtype: torch.dtype, module: nn.Module, args: tuple, output: torch.Tensor) -> torch.Tensor:
    return output.to(dtype)


def _in_float32(layer: Any, forward: Any, hidden: torch.Tensor) -> torch.Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        if type(layer).forward is nn.Linear.forward and layer.weight.dtype != torch.float32:  # an engine rounded it
            return F.linear(hidden.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())
        return forward(hidden.float())


def freeze(model: Model, autocast_dtype: torch.dtype | None) -> Model:
    """Freeze `model`, and store as `autocast_dtype` the weights that autocast would round on every use.

    That halves their memory and changes no output. Weights that were frozen already may be shared, so they stay.
    """
    if autocast_dtype is not None:
        linears = filter(is_stock_linear, model.modules())
        rounded = {layer.weight for layer in linears if layer is not model.get_output_embeddings()}
        for weight in model.parameters():
            if weight.requires_grad:
                _own(weight, autocast_dtype if weight in rounded else weight.dtype)
    return model.requires_grad_(False).eval()


def narrow_embeddings(model: Model, dtype: torch.dtype) -> None:
    """Store a frozen model's embeddings as `dtype` if that loses nothing, as when they were published in it."""
    layer = model.get_input_embeddings()
    if type(layer) is nn.Embedding and all(rows.to(dtype).eq(rows).all() for rows in layer.weight.split(4096)):
        layer.register_forward_hook(partial(_cast_output, layer.weight.dtype))
        _own(layer.weight, dtype)
