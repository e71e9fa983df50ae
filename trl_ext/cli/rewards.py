"""Reading `--reward_funcs`, `--token_reward_funcs` and `--eval_metrics`."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import trl.rewards
from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl.trainer.utils import get_callable_name, is_async_callable

from ..rewards import MetricReward, ModelReward, StepReward, ThinkAnswerReward, think_answer_format
from ..rewards.text import text_of
from ..terminal import refusing
from .flags import GRPOFlags

Reward: TypeAlias = Callable[..., Any]


def sentiment(flags: GRPOFlags) -> ModelReward:
    """The probability that a text is positive, or has another `--reward_label`, under DistilBERT SST-2."""
    return ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", flags.reward_label or "POSITIVE")


_BUILT_IN: dict[str, Callable[[GRPOFlags], Reward]] = {
    "sentiment": sentiment,
    "think_answer": lambda flags: ThinkAnswerReward(flags.reference_column or "answer"),
    "think_answer_format": lambda flags: think_answer_format,
    "accuracy_reward": lambda flags: trl.rewards.accuracy_reward,
    "reasoning_accuracy_reward": lambda flags: trl.rewards.reasoning_accuracy_reward,
    "think_format_reward": lambda flags: trl.rewards.think_format_reward,
}


def load_rewards(
    flags: GRPOFlags, args: TrainingArguments, embedded: Callable[[GRPOFlags], Reward] | None = None
) -> list[Reward]:
    """The reward functions and model that the flags name. If none, `embedded(flags)` rewards the embedded data."""
    rewards = [load_function(name, flags) for name in flags.reward_funcs or []]
    if flags.reward_model_name_or_path:
        options = {"trust_remote_code": args.trust_remote_code, "chat_template_kwargs": args.chat_template_kwargs}
        with refusing(ValueError, OSError, about="`--reward_model_name_or_path`"):
            rewards.append(ModelReward(flags.reward_model_name_or_path, flags.reward_label, **options))
    if rewards or getattr(flags, "token_reward_funcs", None):
        return rewards
    if flags.dataset_name or embedded is None:
        raise ValueError(
            "Your own data needs a reward. Give `--reward_funcs file.py:function`, `--reward_model_name_or_path`, or "
            f"`--reward_funcs` with one of {list(_BUILT_IN)}."
        )
    return [embedded(flags)]


@refusing(OSError, ImportError)
def load_metric(name: str, flags: GRPOFlags, key: str | None = None) -> MetricReward:
    return MetricReward(name, key, flags.reference_column or "reference")


def load_function(name: str, flags: GRPOFlags) -> Reward:
    """A built-in name, `metric:NAME[:KEY]`, `file.py:function` or `module.function`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name](flags)
    if name.startswith("metric:"):
        metric, _, key = name.removeprefix("metric:").partition(":")
        return load_metric(metric, flags, key or None)
    is_file = ".py:" in name
    source, _, function = name.rpartition(":" if is_file else ".")
    if not source or name.endswith(".py") or (name.startswith(".") and not is_file):
        raise ValueError(
            f"The reward `{name}` must be `file.py:function`, `module.function`, `metric:NAME`, or one of "
            f"{list(_BUILT_IN)}."
        )
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"The reward file {source} does not exist.")
    # As under `python file.py` or `python -m module`, its neighbours can be imported.
    sys.path.insert(0, str((Path(source).parent if is_file else Path()).resolve()))
    try:
        found = runpy.run_path(source).get(function) if is_file else getattr(import_module(source), function, None)
    except ModuleNotFoundError as error:
        if is_file or not f"{source}.".startswith(f"{error.name}."):  # a module that the user's code imports
            raise
        raise ValueError(f"The reward `{name}` names the module `{source}`, which cannot be found.") from None
    if not callable(found):
        raise ValueError(f"{source} has no function `{function}`.")
    return found


def given_text(function: Reward, tokenizer: PreTrainedTokenizerBase | None) -> Reward:
    """A user's `function`, which goes on receiving text where a `tokenizer` shows that the prompts became chats."""
    inner = function.func if isinstance(function, partial) else function
    makers = {getattr(maker, "__module__", None) or "" for maker in (inner, *type(inner).__mro__)}
    takes_chats = any(module.startswith(("trl_ext.rewards.", "trl.rewards.")) for module in makers)
    # A `StepReward` hands its arguments on to the user's judge.
    if tokenizer is None or (takes_chats and not isinstance(inner, StepReward)):
        return function

    def call(**arguments: Any) -> Any:
        # From the ids, since a tokenizer that parses responses has moved thoughts and calls out of the message's text.
        completions = tokenizer.batch_decode(arguments["completion_ids"], skip_special_tokens=True)
        return function(**arguments | {"prompts": list(map(text_of, arguments["prompts"])), "completions": completions})

    async def call_async(**arguments: Any) -> Any:
        return await call(**arguments)

    call.__name__ = call_async.__name__ = get_callable_name(function)
    return call_async if is_async_callable(function) else call
