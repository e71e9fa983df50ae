"""From what a trainer is given as `reward_funcs` to the functions that it calls."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..data.cells import Rows, place_of
from ..rewards import ModelReward, ThinkAnswerReward, think_answer_format
from ..rewards.reasoning import CHOICE_COLUMNS
from ..rewards.text import column
from .opening import loading_options
from .prompts import rows_to_check

_MODELS = str | Path | nn.Module


def as_list(sources: Any) -> list[Any]:
    return [] if sources is None else list(sources) if isinstance(sources, list | tuple) else [sources]


def as_functions(reward_funcs: Any, tokenizers: Any, args: Any) -> list[Any]:
    """The reward sources as a new list, in which each model or id has become a `ModelReward`."""
    sources = as_list(reward_funcs)
    if not isinstance(tokenizers, list | tuple):
        # Two models need not share a vocabulary, so one tokenizer cannot be meant for both.
        is_clear = tokenizers is None or sum(isinstance(source, _MODELS) for source in sources) <= 1
        tokenizers = [tokenizers] * (len(sources) if is_clear else 1)
    if len(tokenizers) != len(sources):
        raise ValueError(
            f"The number of `reward_processing_classes` ({len(tokenizers)}) must match the number of `reward_funcs` "
            f"({len(sources)}). Give a list, with `None` for a function or for a model's own tokenizer."
        )
    options = {"chat_template_kwargs": args.chat_template_kwargs, **loading_options(args, other_model=True)}
    return [
        ModelReward(source, tokenizer=tokenizer, **options) if isinstance(source, _MODELS) else source
        for source, tokenizer in zip(sources, tokenizers, strict=True)
    ]


def check_references(functions: list[Any], datasets: dict[str, Rows]) -> None:
    """Stop before training on an answer that `think_answer` could not compare with."""
    for reward in (function for function in functions if isinstance(function, ThinkAnswerReward)):
        for name, dataset in datasets.items():
            first = next(iter(dataset))
            column(first, reward.reference_column, reward.__name__)
            read = [reward.reference_column, *(choices for choices in CHOICE_COLUMNS if choices in first)]
            for index, row in enumerate(rows_to_check(dataset, *read)):
                reward.right_answers(row, place_of(row, index, name))


def with_context(function: Any, per_token: bool, trainer: Any) -> Any:
    """`function`, given what it needs beyond TRL's arguments."""
    if per_token:
        return partial(function, tokenizer=trainer._tokenizer)
    inner = function.func if isinstance(function, partial) else function
    if not (inner is think_answer_format or isinstance(inner, ThinkAnswerReward)):
        return function

    def with_tokens(prompts: list[Any], **kwargs: Any) -> Any:
        """TRL's text has lost the tags that are special tokens, and whatever the chat template wrote."""
        # A `rollout_func` may write chats out by itself.
        is_templated = not isinstance(prompts[0], str) and trainer.processing_class.chat_template is not None
        prompt_ids = trainer._tokenize_prompts(prompts)[0] if is_templated else None
        tokens = {"tokenizer": trainer._tokenizer, "prompt_ids": prompt_ids, "stop_ids": trainer.eos_token_ids}
        return function(prompts=prompts, **kwargs | tokens)

    return with_tokens
