"""Stop on a bad reward at once. TRL would read NaN as `None`, and train on infinity."""

from collections.abc import Callable
from typing import Any

import torch
from trl.trainer.utils import is_async_callable

_LARGEST = torch.finfo(torch.float32).max


def checked(reward_func: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap `reward_func` so that it returns a finite number or `None` for each completion, or raises."""

    def call(**kwargs: Any) -> list[float | None]:
        return _check(reward_func(**kwargs), name, kwargs["prompts"])

    async def call_async(**kwargs: Any) -> list[float | None]:
        return _check(await reward_func(**kwargs), name, kwargs["prompts"])

    return call_async if is_async_callable(reward_func) else call


def _check(rewards: Any, name: str, prompts: list[Any]) -> list[float | None]:
    try:
        rewards = list(rewards)
    except TypeError:
        raise ValueError(f"Reward function `{name}` returned {rewards!r}, not a list of rewards.") from None
    if len(rewards) != len(prompts):
        raise ValueError(f"Reward function `{name}` returned {len(rewards)} rewards for {len(prompts)} completions.")
    for row, reward in enumerate(rewards):
        if reward is not None and not _is_finite_number(reward):
            raise ValueError(
                f"Reward function `{name}` returned {reward!r} for row {row} of the batch (prompt: "
                f"{prompts[row]!r:.200}). Return a finite number, or None to leave the row out."
            )
    return [None if reward is None else float(reward) for reward in rewards]


def _is_finite_number(reward: Any) -> bool:
    try:
        return not isinstance(reward, str) and abs(float(reward)) <= _LARGEST
    except (TypeError, ValueError):
        return False
