"""Reading `--reward_funcs`."""

import runpy
from importlib import import_module
from typing import Any

from ..rewards import ModelReward

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load_rewards(script: Any, args: Any) -> list[Any]:
    """The reward functions and model that the flags name, or else the probability of positive sentiment."""
    rewards = [_load_function(name) for name in script.reward_funcs or []]
    if script.reward_model_name_or_path:
        options = {"trust_remote_code": args.trust_remote_code, "chat_template_kwargs": args.chat_template_kwargs}
        rewards.append(ModelReward(script.reward_model_name_or_path, script.reward_label, **options))
    return rewards or [ModelReward(SENTIMENT_MODEL, script.reward_label or "POSITIVE")]


def _load_function(name: str) -> Any:
    if ".py:" in name:
        file, function = name.rsplit(":", 1)
        return runpy.run_path(file)[function]
    module, function = name.rsplit(".", 1)
    return getattr(import_module(module), function)
