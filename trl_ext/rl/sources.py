"""Where completions come from. To add a source, subclass `Source` and set it as a trainer's `source`."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from accelerate.utils import gather_object
from datasets import IterableDataset
from torch import Tensor

from ..data.cells import Row, Rows, place_of
from ..data.prompts import Prompt, rows_to_check
from ..data.template import Template
from ..ranks import own_rows, refusing_together
from ..rewards.checks import checked_rewards
from .rollout import Reward, Sample
from .sampler import Stops

if TYPE_CHECKING:
    from ..trainers.online_config import OnlineConfig

DEMO_COLUMN = "completion"
Given = list[list[int] | None]  # for each row, any tokens that take the place of a sample


class Source:
    def sample(self, rows: list[Row], index: int) -> list[Sample]:
        """A rewarded completion for each of this rank's `rows` of the run's rollout number `index`."""
        raise NotImplementedError

    def close(self) -> None:
        """Called when `train()` ends, however it ends."""


@dataclass
class PolicySource(Source):
    """The policy. `complete(rows, given)` samples, with any tools or environments, and calls the reward functions."""

    complete: Callable[[list[Row], Given], list[Sample]]

    def sample(self, rows: list[Row], index: int) -> list[Sample]:
        return self.complete(rows, [None] * len(rows))


@dataclass
class Demonstrations(PolicySource):
    """The policy, except that some rows take the dataset's `completion`. Later stages treat those as samples."""

    args: "OnlineConfig"
    template: Template
    stops: Stops

    def check(self, dataset: Rows) -> None:
        found = False
        for index, row in enumerate(rows_to_check(dataset, "prompt", DEMO_COLUMN)):
            if _has_demonstration(row):
                found = bool(self._ids(row, place_of(row, index, "training")))
        if not found and not isinstance(dataset, IterableDataset):
            raise ValueError(f"`demo_ratio` is set, and no row of the training dataset has a `{DEMO_COLUMN}`.")

    def sample(self, rows: list[Row], index: int) -> list[Sample]:
        if not self.args.demo_ratio:
            return super().sample(rows, index)
        chosen = self._choose(gather_object(list(map(_has_demonstration, rows))), index)
        return self.complete(rows, self._given(rows, own_rows(chosen)))

    def given(self, rows: list[Row], index: int) -> Given:
        """The demonstrations for the `rows` of all ranks."""
        return self._given(rows, self._choose(list(map(_has_demonstration, rows)), index))

    def _choose(self, has_one: list[bool], index: int) -> list[bool]:
        share = self.args.demo_ratio * self.args.demo_ratio_decay**index
        return choose_demonstrations(has_one, share, self.args.num_generations, self.args.seed + index)

    def _given(self, rows: list[Row], chosen: list[bool]) -> Given:
        return [
            self._ids(row, f"The row with the prompt {row['prompt']!r:.80}") if is_chosen else None
            for row, is_chosen in zip(rows, chosen, strict=True)
        ]

    def _ids(self, row: Row, where: str) -> list[int]:
        ids = self.template.finished(row["prompt"], row[DEMO_COLUMN], self.stops.ids, where)
        most = self.args.max_completion_length
        if len(ids) > (most or len(ids)):
            raise ValueError(
                f"{where} has a demonstration of {len(ids)} tokens, and `max_completion_length` is {most}. Raise that "
                f"setting, or shorten or empty the row's `{DEMO_COLUMN}`."
            )
        return ids


def choose_demonstrations(has_one: Sequence[bool], share: float, group_size: int, seed: int) -> list[bool]:
    """Choose `share` of the rows, rounded, among those that have one. No group gets a second before all have one."""
    order = random.Random(seed).sample(range(len(has_one)), len(has_one))
    candidates = sorted((row for row in order if has_one[row]), key=lambda row: row % group_size)
    chosen = set(candidates[: int(share * len(has_one) + 0.5)])
    return [row in chosen for row in range(len(has_one))]


def _has_demonstration(row: Row) -> bool:
    completion = row.get(DEMO_COLUMN)
    return bool(completion.strip()) if isinstance(completion, str) else completion not in (None, [])


class Completion(str):
    """A completion's text, which remembers the `token_ids` that were sampled. Encoding it again may give others."""

    token_ids: list[int]


@dataclass
class Caller(Source):
    """The user's own loop, whose rows bring a `prompt`, a `completion` and a `reward`."""

    tokenize: Callable[[list[Prompt]], tuple[list[list[int]], list | None]]
    template: Template
    stops: Stops
    positions: int
    vocabulary: int
    takes_token_rewards: bool

    def sample(self, rows: list[Row], index: int) -> list[Sample]:
        prompts = [row["prompt"] for row in rows]
        prompt_ids, images = self.tokenize(prompts)
        ids = [self._ids(row, self.positions - len(prompt_ids[at]), f"Row {at}") for at, row in enumerate(rows)]
        texts = self.template.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [
            Sample(
                prompt_ids[at],
                ids[at],
                [Reward(reward)],
                is_truncated=not self.stops.has_ended(ids[at]),
                images=images and images[at],
                prompt=prompts[at],
                completion=texts[at] if isinstance(prompts[at], str) else [{"role": "assistant", "content": texts[at]}],
            )
            for at, reward in enumerate(self._checked([row["reward"] for row in rows], prompts, ids))
        ]

    def _ids(self, row: Row, room: int, where: str) -> list[int]:
        ids = row["completion"].token_ids if isinstance(row["completion"], Completion) else row["completion"]
        ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
        if not (isinstance(ids, list | tuple) and all(isinstance(token, Integral) for token in ids)):
            ids = self.template.finished(row["prompt"], ids, self.stops.ids, where)
        if not 0 < len(ids) <= room:
            raise ValueError(
                f"{where} has a completion of {len(ids)} tokens. It needs at least one, and must fit the model's "
                f"{self.positions} positions with its prompt."
            )
        if not all(0 <= token < self.vocabulary for token in ids):
            raise ValueError(f"{where} has a token id outside the vocabulary of {self.vocabulary}.")
        return list(map(int, ids))

    def _checked(self, rewards: list, prompts: list[Prompt], ids: list[list[int]]) -> list:
        is_dense = [
            self.takes_token_rewards and (isinstance(x, list | tuple) or getattr(x, "ndim", 0)) for x in rewards
        ]
        lengths = [len(row) if dense else None for row, dense in zip(ids, is_dense, strict=True)]
        with refusing_together("A reward"):
            return checked_rewards(rewards, "given", prompts, lengths)
