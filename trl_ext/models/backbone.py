"""Finding the parts of a transformers or PEFT model."""

import inspect

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

_UNLIMITED = 2**31 - 1


def without_peft(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper. Its adapter layers stay in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone_of(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The part of `model` that turns tokens into hidden states."""
    return without_peft(model).base_model


def context_length(config: PreTrainedConfig) -> int:
    """The number of positions that a model has."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED


def position_inputs(
    backbone: nn.Module, attention_mask: Tensor | None, input_ids: Tensor | None = None
) -> dict[str, Tensor]:
    """The `position_ids` that left-padded rows need, as keyword arguments. Vision models work out their own."""
    config: PreTrainedConfig = backbone.config
    is_text_model = config.get_text_config() is config
    if (
        attention_mask is None
        or not is_text_model
        or "position_ids" not in inspect.signature(backbone.forward).parameters
    ):
        return {}
    positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
    # With a cache, the mask also covers earlier tokens.
    return {"position_ids": positions if input_ids is None else positions[:, -input_ids.size(1) :]}
