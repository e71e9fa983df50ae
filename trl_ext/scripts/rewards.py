"""Reading `--reward_funcs`, `--token_reward_funcs` and `--eval_metrics`."""

import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import trl.rewards

from ..rewards import MetricReward, ModelReward, ThinkAnswerReward, think_answer_format

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BUILT_IN: dict[str, Callable[[Any], Any]] = {
    "sentiment": lambda script: ModelReward(SENTIMENT_MODEL, script.reward_label or "POSITIVE"),
    "think_answer": lambda script: ThinkAnswerReward(script.reference_column or "answer"),
    "think_answer_format": lambda script: think_answer_format,
    "accuracy_reward": lambda script: trl.rewards.accuracy_reward,
    "reasoning_accuracy_reward": lambda script: trl.rewards.reasoning_accuracy_reward,
    "think_format_reward": lambda script: trl.rewards.think_format_reward,
}


def load_rewards(script: Any, args: Any) -> list[Any]:
    """The reward functions and model that the flags name, or else the probability of positive sentiment."""
    rewards = [load_function(name, script) for name in script.reward_funcs or []]
    if script.reward_model_name_or_path:
        options = {"trust_remote_code": args.trust_remote_code, "chat_template_kwargs": args.chat_template_kwargs}
        rewards.append(ModelReward(script.reward_model_name_or_path, script.reward_label, **options))
    return rewards if rewards or getattr(script, "token_reward_funcs", None) else [load_function("sentiment", script)]


def load_metric(name: str, script: Any, key: str | None = None) -> MetricReward:
    return MetricReward(name, key, script.reference_column or "reference")


def load_function(name: str, script: Any) -> Any:
    """A built-in name, `metric:NAME[:KEY]`, `file.py:function` or `module.function`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name](script)
    if name.startswith("metric:"):
        metric, _, key = name.removeprefix("metric:").partition(":")
        return load_metric(metric, script, key or None)
    is_file = ".py:" in name
    source, _, function = name.rpartition(":" if is_file else ".")
    if not source or name.endswith(".py"):
        raise ValueError(
            f"The reward `{name}` must be `file.py:function`, `module.function`, `metric:NAME`, or one of "
            f"{list(_BUILT_IN)}."
        )
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"The reward file {source} does not exist.")
    # As under `python file.py` or `python -m module`, its neighbours can be imported.
    sys.path.insert(0, str((Path(source).parent if is_file else Path()).resolve()))
    found = runpy.run_path(source).get(function) if is_file else getattr(import_module(source), function, None)
    if not callable(found):
        raise ValueError(f"{source} has no function `{function}`.")
    return found
