"""Opening the policy that a trainer is given."""

from pathlib import Path

from peft import PeftModel
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig, ProcessorMixin, TrainingArguments

from ..models.backbone import Model
from ..models.base import ModelWithValueHead, has_wrapped_keys, load_beside_head
from ..models.loading import find_file, hub_options, is_adapter
from ..models.preparation import disable_dropout
from ..stateful import Plain
from .companions import ModelSource, language_model, loading_options


def open_policy(model: ModelSource, args: TrainingArguments, trainer_kwargs: Plain) -> str | Model:
    """Open what TRL cannot: a `Path`, a value-head model, or an earlier stage's adapter, with its tokenizer."""
    if isinstance(model, ModelWithValueHead):
        _ready_for_training(model, args, trainer_kwargs)
    model = str(model) if isinstance(model, Path) else language_model(model, "model")
    options = loading_options(args)
    has_adapter = isinstance(model, str) and is_adapter(model, **options)
    if not (has_adapter or (isinstance(model, str) and has_wrapped_keys(model))):
        _check_causal(config_of(model, options))
        return model
    _take_saved_tokenizer(str(model), args, trainer_kwargs)
    if (quantization := trainer_kwargs.pop("quantization_config", None)) is not None:
        options["quantization_config"] = quantization
    if has_adapter and trainer_kwargs.pop("peft_config", None) is not None:
        raise ValueError(f"{model} is an adapter, and goes on training as it is. Leave out `peft_config`.")
    return load_beside_head(str(model), **options)


def _ready_for_training(model: ModelWithValueHead, args: TrainingArguments, trainer_kwargs: Plain) -> None:
    can_learn = any(weight.requires_grad for weight in model.pretrained_model.parameters())
    if not can_learn and trainer_kwargs.get("peft_config") is None:
        raise ValueError("No weight of `model` can learn. Load its adapter with `is_trainable=True`.")
    if getattr(args, "disable_dropout", False):
        disable_dropout(model.v_head)
    if model.source and isinstance(model.pretrained_model, PeftModel):
        _take_saved_tokenizer(model.source, args, trainer_kwargs)


def _take_saved_tokenizer(source: str, args: TrainingArguments, trainer_kwargs: Plain) -> None:
    """For an adapter TRL would load the tokenizer of its base, which lacks any added tokens."""
    if trainer_kwargs.get("processing_class") is None and find_file(
        source, "tokenizer_config.json", **loading_options(args)
    ):
        trainer_kwargs["processing_class"] = load_processor(source, args)


def config_of(model: str | Model, options: Plain) -> PreTrainedConfig:
    """The config of a model in memory, or of an id or path under its `loading_options`."""
    reading: Plain = {name: options[name] for name in ("trust_remote_code", "subfolder") if name in options}
    return (
        AutoConfig.from_pretrained(model, **reading | hub_options(options)) if isinstance(model, str) else model.config
    )


def _check_causal(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder. Only causal language models are supported.")


def load_processor(model: str | Model, args: TrainingArguments) -> ProcessorMixin:
    source = model if isinstance(model, str) else model.config.name_or_path
    return AutoProcessor.from_pretrained(
        source, trust_remote_code=args.trust_remote_code, **hub_options(loading_options(args))
    )
