"""From what a trainer is given as `reward_funcs` to the functions that it calls."""

from functools import partial
from typing import Any

from torch import nn

from ..rewards import ModelReward
from .opening import loading_options


def as_list(sources: Any) -> list[Any]:
    return [] if sources is None else list(sources) if isinstance(sources, list | tuple) else [sources]


def as_functions(reward_funcs: Any, tokenizers: Any, args: Any) -> list[Any]:
    """The reward sources as a new list, in which each model or id has become a `ModelReward`."""
    sources = as_list(reward_funcs)
    tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] * len(sources)
    if len(tokenizers) != len(sources):
        raise ValueError(f"There are {len(tokenizers)} `reward_processing_classes` for {len(sources)} `reward_funcs`.")
    options = {"chat_template_kwargs": args.chat_template_kwargs, **loading_options(args, other_model=True)}
    return [
        ModelReward(source, tokenizer=tokenizer, **options) if isinstance(source, str | nn.Module) else source
        for source, tokenizer in zip(sources, tokenizers, strict=True)
    ]


def with_context(function: Any, per_token: bool, trainer: Any) -> Any:
    """`function`, given what it needs beyond TRL's arguments."""
    return partial(function, tokenizer=trainer._tokenizer) if per_token else function
