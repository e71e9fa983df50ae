"""From what a trainer is given as `reward_funcs` to the functions that it calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn
from transformers import TrainingArguments

from ..data.cells import Rows, place_of
from ..data.prompts import Prompt, rows_to_check
from ..data.template import Template
from ..ranks import raise_together
from ..rewards import ModelReward, ThinkAnswerReward, think_answer_format
from ..rewards.checks import checked
from ..rewards.reasoning import CHOICE_COLUMNS
from ..rewards.text import column
from ..rl.custom import as_list
from ..rl.rollout import Reward
from .companions import loading_options

RewardFunc = Callable[..., object]
_MODELS = str | Path | nn.Module


def as_functions(reward_funcs: object, tokenizers: object, args: TrainingArguments) -> list[RewardFunc]:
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


def check_references(functions: list[RewardFunc], datasets: dict[str, Rows]) -> None:
    """Stop before training on an answer that `think_answer` could not compare with."""
    for reward in (function for function in functions if isinstance(function, ThinkAnswerReward)):
        for name, dataset in datasets.items():
            first = next(iter(dataset))
            column(first, reward.reference_column, reward.__name__)
            read = [reward.reference_column, *(choices for choices in CHOICE_COLUMNS if choices in first)]
            for index, row in enumerate(rows_to_check(dataset, *read)):
                reward.right_answers(row, place_of(row, index, name))


@dataclass
class RewardCalls:
    """The reward functions for one rollout. `functions` wrap the `given` ones, to check and keep their results."""

    given: list[RewardFunc]
    names: list[str]
    weights: list[float]
    per_token: list[RewardFunc]  # those of `given` that reward each token
    template: Template
    tokenize: Callable[[list[Prompt]], tuple[list[list[int]], object]]
    stop_ids: list[int]

    def __post_init__(self) -> None:
        self._returned: list[list] = [[] for _ in self.given]
        self._errors: list[Exception] = []
        self.functions = [
            checked(self._with_context(function), name, function in self.per_token, kept, self._errors)
            for function, name, kept in zip(self.given, self.names, self._returned, strict=True)
        ]

    def by_row(self) -> list[list[Reward]]:
        """Each completion's rewards. Every rank must call this."""
        raise_together(self._errors, "A reward function")
        return [list(map(Reward, values, self.names, self.weights)) for values in zip(*self._returned, strict=True)]

    def _with_context(self, function: RewardFunc) -> RewardFunc:
        """`function`, given what it needs beyond TRL's arguments."""
        if function in self.per_token:
            return partial(function, tokenizer=self.template.tokenizer)
        inner = function.func if isinstance(function, partial) else function
        reads_tags = inner is think_answer_format or isinstance(inner, ThinkAnswerReward)
        return partial(self._with_tokens, function) if reads_tags else function

    def _with_tokens(self, function: RewardFunc, /, prompts: list[Prompt], **kwargs: object) -> object:
        """TRL's text has lost the tags that are special tokens, and whatever the chat template wrote."""
        # A `rollout_func` may write chats out by itself.
        is_templated = not isinstance(prompts[0], str) and self.template.processor.chat_template is not None
        prompt_ids = self.tokenize(prompts)[0] if is_templated else None
        tokens = {"tokenizer": self.template.tokenizer, "prompt_ids": prompt_ids, "stop_ids": self.stop_ids}
        return function(prompts=prompts, **kwargs | tokens)
