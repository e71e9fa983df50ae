"""Finding the parts of a transformers or PEFT model."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

Model: TypeAlias = PreTrainedModel | PeftModel
_UNLIMITED = 2**31 - 1
# These adapters have layers of their own, but also act on a whole call of the model.
_ADAPTERS_OF_WHOLE_CALLS = ("POLY", "SHADOW", "XLORA")


def without_peft(model: Model) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper. Its adapter layers stay in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone_of(model: Model) -> PreTrainedModel:
    """The part of `model` that turns tokens into hidden states."""
    return without_peft(model).base_model


def wrappers_of(model: Model) -> list[nn.Module]:
    """The modules that a call of `model` passes through on its way to the backbone."""
    return [model, model.base_model, without_peft(model)] if isinstance(model, PeftModel) else [model]


def adapts_only_layers(model: Model) -> bool:
    """Whether all the adapters of `model` act when its layers are called without the PEFT wrapper."""
    return not isinstance(model, PeftModel) or (
        isinstance(model.base_model, BaseTuner)
        and not any(
            adapter.peft_type in _ADAPTERS_OF_WHOLE_CALLS or getattr(adapter, "alora_invocation_tokens", None)
            for adapter in model.peft_config.values()
        )
    )


def learns_prompts(model: Model) -> bool:
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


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
    positions = (attention_mask.long().cumsum(dim=1) - 1).clamp(min=0)
    # With a cache, the mask also covers earlier tokens.
    return {"position_ids": positions if input_ids is None else positions[:, -input_ids.size(1) :]}


def count_positions_after_prompts(model: Model) -> None:
    """PEFT drops the `position_ids` of a model with a learnt prompt, so left padding would change its outputs."""
    if learns_prompts(model) and _count_positions not in (lm := without_peft(model))._forward_pre_hooks.values():
        lm.register_forward_pre_hook(_count_positions, with_kwargs=True)


def _count_positions(lm: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    mask, embedded = kwargs.get("attention_mask"), kwargs.get("inputs_embeds")
    if kwargs.get("position_ids") is None and isinstance(mask, Tensor) and mask.dim() == 2:
        kwargs = kwargs | position_inputs(
            lm.base_model, mask, kwargs.get("input_ids") if embedded is None else embedded
        )
    return args, kwargs


def run_whole(model: Model, call: Callable | None = None, **inputs: Any) -> tuple[ModelOutput, Tensor | None]:
    """The output of the model's own forward pass (or of `call`) on padded rows, and its last hidden states.

    Logits and hidden states are those of `input_ids` alone, without any that a learnt prompt puts before them.
    """
    backbone, tokens, hidden = backbone_of(model), inputs.get("input_ids"), []
    count_positions_after_prompts(model)
    if not learns_prompts(model):
        inputs = position_inputs(backbone, inputs.get("attention_mask"), tokens) | inputs
    # OPT calls its decoder, and not the backbone around it.
    with getattr(backbone, "decoder", backbone).register_forward_hook(lambda _, args, output: hidden.append(output[0])):
        output = (call or model)(**inputs)
    own = slice(-tokens.size(1) if learns_prompts(model) and tokens is not None else None, None)
    if own.start and "logits" in output and output.logits.dim() == 3:
        output.logits = output.logits[:, own]
    return output, hidden[-1][:, own] if hidden else None
