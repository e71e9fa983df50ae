"""Opening the models that a trainer is given."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from peft import PeftModel
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from ..models.base import ModelWithValueHead, has_wrapped_keys, load_beside_head
from ..models.loading import find_file, hub_options, is_adapter
from ..models.preparation import disable_dropout
from ..models.sharding import unpartitioned_loading
from ..models.value_model import ValueModel
from ..overrides import replaced
from .base import prepare_layers


def open_policy(model: Any, args: Any, trainer_kwargs: dict[str, Any]) -> Any:
    """Open what TRL cannot: a `Path`, a value-head model, or an earlier stage's adapter, with its tokenizer."""
    if isinstance(model, ModelWithValueHead):
        _ready_for_training(model, args, trainer_kwargs)
    model = str(model) if isinstance(model, Path) else language_model(model, "model")
    options = loading_options(args)
    has_adapter = isinstance(model, str) and is_adapter(model, **options)
    if not (has_adapter or (isinstance(model, str) and has_wrapped_keys(model))):
        _check_causal(config_of(model, options))
        return model
    _take_saved_tokenizer(model, args, trainer_kwargs)
    if (quantization := trainer_kwargs.pop("quantization_config", None)) is not None:
        options["quantization_config"] = quantization
    if has_adapter and trainer_kwargs.pop("peft_config", None) is not None:
        raise ValueError(f"{model} is an adapter, and goes on training as it is. Leave out `peft_config`.")
    return load_beside_head(model, **options)


def _ready_for_training(model: ModelWithValueHead, args: Any, trainer_kwargs: dict[str, Any]) -> None:
    can_learn = any(weight.requires_grad for weight in model.pretrained_model.parameters())
    if not can_learn and trainer_kwargs.get("peft_config") is None:
        raise ValueError("No weight of `model` can learn. Load its adapter with `is_trainable=True`.")
    if getattr(args, "disable_dropout", False):
        disable_dropout(model.v_head)
    if model.source and isinstance(model.pretrained_model, PeftModel):
        _take_saved_tokenizer(model.source, args, trainer_kwargs)


def _take_saved_tokenizer(source: str, args: Any, trainer_kwargs: dict[str, Any]) -> None:
    """For an adapter TRL would load the tokenizer of its base, which lacks any added tokens."""
    if trainer_kwargs.get("processing_class") is None and find_file(
        source, "tokenizer_config.json", **loading_options(args)
    ):
        trainer_kwargs["processing_class"] = load_processor(source, args)


def language_model(model: Any, argument: str) -> Any:
    """`model` without any value head."""
    if isinstance(model, ValueModel):
        raise TypeError(f"`{argument}` needs a language model. A `ValueModel` gives values and no logits.")
    return model.pretrained_model if isinstance(model, ModelWithValueHead) else model


@contextmanager
def allowing_adapters(reference: Any = None) -> Iterator[None]:
    """TRL's constructors refuse an adapter on the output layer or on a `reference`, as their scoring misses it."""

    def is_peft_policy(model: Any) -> bool:
        return model is not reference and is_peft_model(model)

    with ExitStack() as stack:
        for kind in ("dpo", "grpo", "sft"):
            if trainer := sys.modules.get(f"trl.trainer.{kind}_trainer"):
                stack.enter_context(replaced(trainer, BaseTunerLayer=(), is_peft_model=is_peft_policy))
        yield


def config_of(model: Any, options: dict[str, Any]) -> Any:
    """The config of a model in memory, or of an id or path under its `loading_options`."""
    reading: dict[str, Any] = {name: options[name] for name in ("trust_remote_code", "subfolder") if name in options}
    return (
        AutoConfig.from_pretrained(model, **reading | hub_options(options)) if isinstance(model, str) else model.config
    )


def _check_causal(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder. Only causal language models are supported.")


def load_processor(model: Any, args: Any) -> Any:
    source = model if isinstance(model, str) else model.config.name_or_path
    return AutoProcessor.from_pretrained(
        source, trust_remote_code=args.trust_remote_code, **hub_options(loading_options(args))
    )


def loading_options(args: Any, other_model: bool = False) -> dict[str, Any]:
    """The `from_pretrained` arguments for the policy, or those of them that suit an `other_model`."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    policy_only = ("revision", "quantization_config", "device_map") if other_model else ()
    return {name: value for name, value in options.items() if name not in policy_only}


def load_companion(source: str | Path, args: Any, load: Any = load_beside_head) -> Any:
    return load(str(source), **loading_options(args, other_model=True))


def open_companion(source: Any, trainer: Any, argument: str, load: Any = load_beside_head) -> Any:
    """A reference, critic or teacher from an id, path or model. It must share the policy's token ids."""
    with unpartitioned_loading():
        is_name = isinstance(source, str | Path)
        model = load_companion(source, trainer.args, load) if is_name else source
    prepare_layers(model.pretrained_model if isinstance(model, ModelWithValueHead) else model, trainer)
    ours = trainer._tokenizer.get_vocab()
    origin = str(source) if is_name else model.config.name_or_path
    if origin and origin != trainer.model.config.name_or_path and (theirs := _vocabulary(origin, trainer.args)):
        for token, index in theirs.items():
            if ours.get(token, index) != index or (token not in ours and index < trainer._tokenizer.vocab_size):
                raise ValueError(
                    f"`{argument}` has another tokenizer than the policy: {token!r} is {index} there and "
                    f"{ours.get(token, 'absent')} here."
                )
    size = model.config.get_text_config().vocab_size
    if size < min(len(ours), trainer.model.config.get_text_config().vocab_size):
        raise ValueError(f"`{argument}` knows {size} tokens, and the policy's tokenizer has {len(ours)}.")
    return model


def _vocabulary(origin: str, args: Any) -> dict[str, int] | None:
    """The token map saved with a model, if there is one to compare."""
    try:
        if not any(find_file(origin, name) for name in ("tokenizer_config.json", "tokenizer.json")):
            return None
    except OSError:  # a model in memory may outlive the folder it came from
        return None
    return AutoTokenizer.from_pretrained(origin, trust_remote_code=args.trust_remote_code).get_vocab()
