"""Making a model fit to train, and copying it to serve as a reference or a critic."""

import copy
import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..overrides import ConfigView
from .backbone import without_peft

LINEAR_LAYERS = (nn.Linear, Conv1D)
_NOISE_SETTING = re.compile("dropout|pdrop|layerdrop|drop_path|jitter")


def _zeroed_noise(holder: Any) -> dict[str, float]:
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


def keep_updates_exact(model: nn.Module) -> None:
    """Make sure that gradients arrive, and that small updates do not round away."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in model.modules():
        # bitsandbytes would repack 4-bit weights for inference, after which they pass no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def twin(model: Any, share_frozen: bool = True) -> Any:
    """A copy of `model` with its own trainable weights. Frozen ones, such as a LoRA's base, stay shared."""
    shared = [parameter for parameter in model.parameters() if share_frozen and not parameter.requires_grad]
    shared += [parameter.quant_state for parameter in shared if hasattr(parameter, "quant_state")]
    copied = copy.deepcopy(model, memo={id(item): item for item in shared})
    # Trainers patch these with closures, which would go on calling the original model.
    for module in filter(None, (copied, without_peft(copied), copied.get_output_embeddings())):
        vars(module).pop("forward", None)
        vars(module).pop("_original_forward", None)
    return copied


def freeze(model: Any, autocast_dtype: torch.dtype | None) -> Any:
    """Freeze `model`, and store as `autocast_dtype` the weights that autocast would round on every use.

    That halves their memory and changes no output. Weights that were frozen already may be shared, so they stay.
    """
    for module in model.modules():
        is_rounded = type(module) in LINEAR_LAYERS and module is not model.get_output_embeddings()
        if autocast_dtype is not None and is_rounded and module.weight.requires_grad:
            module.weight.data = module.weight.data.to(autocast_dtype)
    return model.requires_grad_(False).eval()
