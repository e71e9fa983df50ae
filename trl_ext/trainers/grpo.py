"""GRPO: sample a group for each prompt -> score -> compare within the group -> clipped updates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from ..advantages import group_advantages
from ..losses.kl import MAX_LOG_RATIO
from ..ranks import own_rows
from ..rl.custom import checked_like
from ..rl.judge import Scores
from ..rl.rollout import Rollout, Sample
from ..rl.scorer import Scored
from .arguments import default_args
from .companions import ModelSource
from .grpo_config import GRPOConfig
from .online import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    """`trl.GRPOTrainer` with fast sampling and scoring, shaped scores and demonstrations. It also takes:

    Args:
        advantage_func: `(scores) -> advantages`, each (prompts, `num_generations`), in the place of the group baseline.
            A completion without a score is NaN.
        **kwargs: `ref_model`, `policy_loss_func` and `eval_metrics`, as in `OnlineTrainer`.
    """

    has_token_advantages = False

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: object = None,
        args: GRPOConfig | None = None,
        *rest: Any,
        advantage_func: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, GRPOConfig, model)
        if advantage_func and args.changed("multi_objective_aggregation"):
            raise ValueError("`advantage_func` gets the summed score, so `multi_objective_aggregation` has no effect.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        self.advantage_func = advantage_func

    def make_rollout(self, samples: list[Sample], learns: bool) -> Rollout:
        rollout, scores = self.judge.score(samples, learns)  # with the EOS penalty, normalised and clipped
        rollout = self.with_logps(rollout, needs_old=self.plan.moves_within_rollout)
        size = self.num_generations if learns else self.num_generations_eval
        pools = scores.totals.double().view(-1, len(scores.totals) if self.scale_rewards == "batch" else size)
        is_flat = nanstd(pools, dim=1) < 1e-8 if pools.size(1) > 1 else pools.new_ones(1)
        self.metrics.note("frac_reward_zero_std", is_flat.float().mean())
        return self.with_advantages(rollout, own_rows(self._advantages(scores, size)))

    def _advantages(self, scores: Scores, size: int) -> Tensor:
        """For the rows of all ranks, since a group of `size` may lie on several."""
        if self.advantage_func:
            groups = scores.scaled.scores.view(-1, size)
            return checked_like(self.advantage_func(groups), ~groups.isnan(), "advantage_func").flatten()
        if self.multi_objective_aggregation == "sum_then_normalize":
            return group_advantages(scores.scaled.scores, size, self.scale_rewards)
        each = torch.stack([group_advantages(column, size, "group") for column in scores.by_function.T], dim=1)
        summed = (each @ scores.weights).masked_fill(scores.totals.isnan(), torch.nan)
        return group_advantages(summed, len(summed), "batch")

    def loss(self, part: Rollout, scored: Scored) -> Tensor:
        if part.ref_logps is not None:  # TRL takes exp(reference - policy), and that must not overflow
            part = replace(part, ref_logps=part.ref_logps.minimum(scored.logps.detach() + MAX_LOG_RATIO))
        return self.policy_loss(part, scored, self.beta)
