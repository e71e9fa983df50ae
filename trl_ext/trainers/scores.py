"""From reward functions to each completion's normalised score."""

from typing import Any

import torch
from torch import Tensor

from ..overrides import replaced
from ..rewards import ModelReward
from ..rewards.checks import checked
from ..rewards.scale import RewardScale
from ..rewards.shaping import total_scores
from ..rl.batch import Batch, policy_mask
from .demonstrations import Demonstrations
from .interrupts import raise_together
from .reward_sources import with_context


class Scores(Demonstrations):
    """Checks every reward, takes off the missing-EOS penalty, and normalises.

    Attributes:
        reward_stats: The running statistics of the scores.
    """

    def _set_up_rewards(self) -> None:
        for function in self.reward_funcs:
            if isinstance(function, ModelReward):
                function.model.to(self.accelerator.device)
                function.autocast_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
                    self.accelerator.mixed_precision
                )
        self.reward_scale = RewardScale(self.args.reward_normalization, self.args.reward_clip)
        self.reward_stats = self.reward_scale.scores

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids: list[list[int]]
    ) -> Tensor:
        """TRL's rewards for all ranks' completions. Their scores are left in `self._scores`."""
        self._per_token = [function in self.token_reward_funcs for function in self.reward_funcs]
        self._returned: list[list[Any]] = [[] for _ in self.reward_funcs]
        errors: list[Exception] = []
        functions = [
            checked(with_context(function, per_token, self), name, per_token, kept, errors)
            for function, name, per_token, kept in zip(
                self.reward_funcs, self.reward_func_names, self._per_token, self._returned, strict=True
            )
        ]
        with self.clock.phase("rewards"), replaced(self, reward_funcs=functions):
            rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        raise_together(errors)
        weights, per_token = self.reward_weights.to(rewards.device), torch.tensor(self._per_token)
        all_truncated, penalty = self.accelerator.gather(self._truncated), self.args.missing_eos_penalty
        self._scores = total_scores(rewards[:, ~per_token], weights[~per_token], all_truncated, penalty)
        # A row without a score pays the penalty out of its token rewards.
        pays = all_truncated & self._scores.isnan()
        self._token_sums = total_scores(rewards[:, per_token], weights[per_token], pays, penalty)
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        """TRL's rollout, plus each row's normalised score (`scores`) and whether it was cut off (`truncated`)."""
        batch = super()._generate_and_score_completions(inputs)
        self._record("objective/scores", self._scores.nanmean())
        if "is_demo" in batch:
            is_demo = self.accelerator.gather(batch["is_demo"])
            self._record("demo/ratio", is_demo.float().mean())
            self._record("demo/sampled_scores", self._scores[~is_demo].nanmean())
        batch["raw_scores"] = self._own_rows(self._scores)
        apart = self._set_apart(batch)
        is_apart = self.accelerator.gather(apart)
        judged, token_sums = (x.masked_fill(is_apart, torch.nan) for x in (self._scores, self._token_sums))
        self._scaled = self.reward_scale(judged, token_sums, update=self.model.training)
        self._scores = self._scaled.scores
        penalties = self._truncated * (self.args.missing_eos_penalty or 0.0) / self._scaled.token_unit
        scores = self._own_rows(self._scores)
        is_rewarded = ~(scores.isnan() & self._own_rows(token_sums).isnan())
        is_kept = (apart | is_rewarded) & ~(self._truncated & self.args.mask_truncated_completions)
        batch["completion_mask"] = batch["completion_mask"] * is_kept[:, None]
        batch["num_items_in_batch"] = self._sum_over_ranks(policy_mask(batch).sum())
        if "is_demo" in batch:
            batch["demo_tokens"] = self._sum_over_ranks(policy_mask(batch)[batch["is_demo"]].sum())
        return batch | {"scores": scores.where(~scores.isnan(), -penalties), "truncated": self._truncated}

    def _dense_rewards(self, batch: Batch) -> Tensor:
        """(B, T), the sum of what the `token_reward_funcs` returned for the last rollout."""
        dense = torch.zeros(batch["completion_ids"].shape)
        for returned, per_token in zip(self._returned, self._per_token, strict=True):
            for row, rewards in enumerate(returned if per_token else []):
                if rewards is not None:
                    dense[row, : len(rewards)] += torch.tensor(rewards)
        return dense.to(self.accelerator.device)
