"""Demonstrations: some rows of a rollout take the dataset's `completion` in the place of a sample."""

from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import IterableDataset

from ..data.cells import place_of
from ..rl.batch import Batch, policy_mask
from ..rl.demonstrations import choose_demonstrations
from .given import GivenRollouts
from .prompts import rows_to_check

_COLUMN = "completion"


class Demonstrations(GivenRollouts):
    """Marks a rollout's demonstrations in `is_demo`. Everything after sampling treats them as samples."""

    rollouts_made = 0
    _demonstrations: dict[int, list[int]]  # by row, until the first turn is sampled

    def _check_demonstrations(self) -> None:
        self._demonstrations = {}
        if not self.args.demo_ratio:
            return
        if self.rollout_func or self.train_dataset is None:
            raise ValueError("`demo_ratio` needs a `train_dataset`, and sampling that no `rollout_func` replaces.")
        found = False
        for row, cells in enumerate(rows_to_check(self.train_dataset, "prompt", _COLUMN)):
            if has_demonstration(cells):
                found = bool(self._demonstration_ids(cells, place_of(cells, row, "training")))
        if not found and not isinstance(self.train_dataset, IterableDataset):
            raise ValueError(f"`demo_ratio` is set, and no row of the training dataset has a `{_COLUMN}`.")

    def _demonstration_ids(self, row: dict[str, Any], where: str) -> list[int]:
        ids = self._finished_ids(row["prompt"], row[_COLUMN], where)
        if len(ids) > (self.max_completion_length or len(ids)):
            raise ValueError(
                f"{where} has a demonstration of {len(ids)} tokens, and `max_completion_length` is "
                f"{self.max_completion_length}. Raise that setting, or shorten or empty the row's `{_COLUMN}`."
            )
        return ids

    def _choose_demonstrations(self, has_one: list[bool], rollout: int) -> list[bool]:
        share = self.args.demo_ratio * self.args.demo_ratio_decay**rollout
        return choose_demonstrations(has_one, share, self.num_generations, self.args.seed + rollout)

    def _demo_rows(self, inputs: list[dict[str, Any]]) -> list[bool]:
        """Which of this rank's rows are demonstrations."""
        chosen = self._choose_demonstrations(gather_object(list(map(has_demonstration, inputs))), self.rollouts_made)
        return self._own_rows(chosen)

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        # With images, TRL tells chats from text by any one column, and a chat's demonstration may be text.
        rows = [{name: x for name, x in row.items() if name != _COLUMN} for row in inputs] if self._is_vlm else inputs
        if not (self.args.demo_ratio and self.model.training):
            return super()._generate_and_score_completions(rows)
        if self._given:
            is_demo = [sample.is_demo for sample in self._given]
        else:
            is_demo = self._demo_rows(inputs)
            self._demonstrations = {
                row: self._demonstration_ids(cells, f"The row with the prompt {cells['prompt']!r:.80}")
                for row, cells in enumerate(inputs)
                if is_demo[row]
            }
        batch = super()._generate_and_score_completions(rows)
        return batch | {"is_demo": torch.tensor(is_demo, device=self.accelerator.device)}

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        given, self._demonstrations = self._demonstrations, {}
        # vLLM takes whole groups, and a sharded model needs every rank to take part.
        samples_all = self.use_vllm or self.is_sharded
        rows = [row for row in range(len(prompt_ids)) if samples_all or row not in given]
        if not rows:
            return [given[row] for row in sorted(given)], None, None
        sampled, logprobs, sampling_mask = super()._generate_single_turn(
            [prompt_ids[row] for row in rows], images and [images[row] for row in rows], num_generations
        )
        completions = dict(zip(rows, sampled, strict=True)) | given
        if logprobs is not None:  # TRL makes no correction for a token without one
            logprobs = [[None] * len(given[row]) if row in given else ours for row, ours in enumerate(logprobs)]
        return [completions[row] for row in range(len(prompt_ids))], logprobs, sampling_mask

    def _set_apart(self, batch: Batch) -> torch.Tensor:
        """(B,), true on the rows that get `demo_advantage`, which stay out of every statistic."""
        if "is_demo" in batch and self.args.demo_advantage is not None:
            return batch["is_demo"]
        return torch.zeros(len(batch["prompt_ids"]), dtype=torch.bool, device=self.accelerator.device)

    def _judged_mask(self, batch: Batch) -> torch.Tensor:
        """(B, T), true on the policy tokens whose advantages come from rewards."""
        return policy_mask(batch) & ~self._set_apart(batch)[:, None]

    def _with_demo_advantage(self, advantages: torch.Tensor, batch: Batch) -> torch.Tensor:
        apart = self._set_apart(batch)
        apart = apart if advantages.dim() == 1 else apart[:, None] & policy_mask(batch)
        return advantages.masked_fill(apart, self.args.demo_advantage or 0.0)


def has_demonstration(row: dict[str, Any]) -> bool:
    completion = row.get(_COLUMN)
    return bool(completion.strip()) if isinstance(completion, str) else completion not in (None, [])
