"""Process rewards: a number for each step of a completion."""

from collections.abc import Callable, Sequence
from typing import Any


class StepReward:
    """Turns a judge of steps into one of `token_reward_funcs`. A step's reward lands on the token that ends it.

    Args:
        judge: Called like a reward function, with `steps` as well: for each completion, its steps as text. It returns,
            for each completion, a number for each step, or `None`.
        separator: The text that ends a step.
    """

    def __init__(self, judge: Callable[..., Sequence[Sequence[float] | None]], separator: str = "\n") -> None:
        self.judge, self.separator = judge, separator
        self.__name__ = getattr(judge, "__name__", type(judge).__name__)

    def __call__(self, completion_ids: list[list[int]], tokenizer: Any, **kwargs: Any) -> list[list[float] | None]:
        steps = [self._steps(ids, tokenizer) for ids in completion_ids]
        judged = self.judge(steps=[list(row.values()) for row in steps], completion_ids=completion_ids, **kwargs)
        rewards: list[list[float] | None] = []
        for row, (ids, ends, scores) in enumerate(zip(completion_ids, steps, judged, strict=True)):
            if scores is not None and len(scores) != len(ends):
                raise ValueError(f"`{self.__name__}` returned {len(scores)} rewards for row {row}'s {len(ends)} steps.")
            at_end = None if scores is None else dict(zip(ends, scores, strict=True))
            rewards.append(None if at_end is None else [at_end.get(index, 0.0) for index in range(len(ids))])
        return rewards

    def _steps(self, ids: list[int], tokenizer: Any) -> dict[int, str]:
        """The text of each step that is not blank, by the index of its last token."""
        steps, start = {}, 0
        for index in range(len(ids)):
            # The separator's bytes may be spread over as many tokens.
            tail = ids[max(start, index - len(self.separator.encode())) : index + 1]
            if index == len(ids) - 1 or self.separator in tokenizer.decode(tail, skip_special_tokens=True):
                if text := tokenizer.decode(ids[start : index + 1], skip_special_tokens=True).strip():
                    steps[index] = text
                start = index + 1
        return steps
