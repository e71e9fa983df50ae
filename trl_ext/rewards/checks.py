"""Stop on a bad reward at once. TRL would read NaN as `None`, and train on infinity."""

from collections.abc import Callable
from typing import Any

import torch
from trl.trainer.utils import is_async_callable

_LARGEST = torch.finfo(torch.float32).max


def checked(
    reward_func: Callable[..., Any], name: str, per_token: bool, kept: list[Any], errors: list[Exception]
) -> Callable[..., Any]:
    """Wrap `reward_func` so that it returns a finite number or `None` for each completion.

    A function that rewards `per_token` gives a list for each completion, and the wrapper returns its sum. The rewards
    as they were given are left in `kept`. An error is left in `errors`, to raise once the ranks have exchanged rewards.
    """

    def finish(rewards: Any, kwargs: dict[str, Any]) -> list[float | None]:
        lengths = [len(ids) if per_token else None for ids in kwargs["completion_ids"]]
        kept[:] = checked_rewards(rewards, name, kwargs["prompts"], lengths)
        return [sum(reward) if isinstance(reward, list) else reward for reward in kept]

    def put_off(error: Exception, kwargs: dict[str, Any]) -> list[float | None]:
        errors.append(error)
        return [0.0] * len(kwargs["prompts"])

    def call(**kwargs: Any) -> list[float | None]:
        try:
            return finish(reward_func(**kwargs), kwargs)
        except Exception as error:
            return put_off(error, kwargs)

    async def call_async(**kwargs: Any) -> list[float | None]:
        try:
            return finish(await reward_func(**kwargs), kwargs)
        except Exception as error:
            return put_off(error, kwargs)

    return call_async if is_async_callable(reward_func) else call


def checked_rewards(rewards: Any, name: str, prompts: list[Any], lengths: list[int | None]) -> list[Any]:
    """Each of `rewards` as `None` or a finite number, or as a list of those where a row's length is given."""
    try:
        rewards = list(rewards)
    except TypeError:
        raise ValueError(f"Reward function `{name}` returned {rewards!r}, not a list of rewards.") from None
    if len(rewards) != len(prompts):
        raise ValueError(f"Reward function `{name}` returned {len(rewards)} rewards for {len(prompts)} completions.")
    for row, (reward, length) in enumerate(zip(rewards, lengths, strict=True)):
        if reward is None:
            continue
        try:
            rewards[row] = _number(reward) if length is None else _numbers(reward, length)
        except (TypeError, ValueError):
            wanted = "" if length is None else f" for each of its {length} tokens"
            raise ValueError(
                f"Reward function `{name}` returned {reward!r:.200} for row {row} of the batch (prompt: "
                f"{prompts[row]!r:.200}). Return a finite number{wanted}, or None to leave the row out."
            ) from None
    return rewards


def _number(reward: Any) -> float:
    if isinstance(reward, str) or not abs(float(reward)) <= _LARGEST:
        raise ValueError
    return float(reward)


def _numbers(rewards: Any, count: int) -> list[float]:
    if len(rewards) != count:
        raise ValueError
    return [_number(reward) for reward in rewards]
