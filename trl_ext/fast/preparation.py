"""Giving a model's layers our quicker forward passes."""

from functools import partial

from torch import nn
from transformers.activations import NewGELUActivation

from ..models.backbone import Model
from ..models.stock import LINEAR_TYPES, is_stock
from .cpu_layers import lean_embedding, lean_linear
from .llama_layer import fuse_llama_layers
from .scoring import is_fast


def prepare_layers(model: Model, on_cpu: bool, is_sharded: bool) -> None:
    """Speed up, in place, as many layers as may be. `model` computes what it did, and is saved as it was."""
    # Sharding engines gather weights around the calls of a model's own modules.
    can_go_round = is_fast(model) and not is_sharded
    speed_up(model, on_cpu and can_go_round)
    if can_go_round:
        fuse_llama_layers(model)


def speed_up(model: nn.Module, on_cpu: bool = True) -> None:
    """Give some layers of `model` a quicker way to compute the same thing."""
    for module in model.modules():
        for name, child in module.named_children():
            if not is_stock(child):
                continue
            # transformers spells this GELU out as eight operations.
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))
            elif on_cpu and type(child) in LINEAR_TYPES:
                vars(child).setdefault("forward", partial(lean_linear, child))
            elif on_cpu and type(child) is nn.Embedding:
                vars(child).setdefault("forward", partial(lean_embedding, child))
