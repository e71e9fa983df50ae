"""Every private name of transformers and TRL that `models/` and `fast/` use, and why no public one serves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from ..overrides import ConfigView, replaced


def attention_name(config: PreTrainedConfig) -> str:
    """The attention function that a model uses. transformers has a public way to set it, and none to read it."""
    return config._attn_implementation


def with_attention(config: PreTrainedConfig, name: str) -> ConfigView:
    """`config` with another attention function. `set_attn_implementation` would change every call of the model."""
    return ConfigView(config, _attn_implementation=name)


def checkpointed(layer: GradientCheckpointingLayer, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """`forward(hidden)` under the user's checkpointing options, which a layer applies only to its own `forward`."""
    return layer._gradient_checkpointing_func(forward, hidden)


def layer_class_names(model: PreTrainedModel) -> set[str]:
    """The blocks to shard whole. Not every model's are a `GradientCheckpointingLayer`."""
    return set(getattr(model, "_no_split_modules", None) or ())


def unpartitioned_loading() -> AbstractContextManager[None]:
    """Under ZeRO-3, transformers partitions every model that it loads, though only the policy gets an engine.

    `unset_hf_deepspeed_config` stops that too, but nothing public gives the object that would set it again.
    """
    return replaced(import_module("transformers.integrations.deepspeed"), _hf_deepspeed_config_weak_ref=None)


def forget_key_mapping(model: PreTrainedModel, pattern: str) -> None:
    """Keep saving from undoing this `key_mapping`. `save_original_format=False` would also skip the model's own."""
    if conversions := getattr(model, "_weight_conversions", None):
        conversions[:] = [conversion for conversion in conversions if pattern not in conversion.source_patterns]


def file_if_present(source: str, name: str, **options: Any) -> str | None:
    """`cached_file`, or `None` for a missing file. It would raise the same `OSError` as for a wrong id or token."""
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **options)


def beneath_fused_head(forward: Any) -> Callable[..., Any] | None:
    """The `forward` that TRL's `add_fused_lm_head` went over, which it keeps only in a closure."""
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["original_forward"].cell_contents if "original_forward" in cells else None
