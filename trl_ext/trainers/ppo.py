"""PPO with a critic: sample -> score -> reward each token -> value each state -> advantages -> clipped updates.

`OnlineTrainer.training_step` gets samples from `self.source`, calls `make_rollout` on them, and then `loss` on each
pass of each epoch. The clipped surrogate is TRL's, and the optimiser's step is `Trainer`'s.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..advantages import masked_mean, mean_of_sums, whiten
from ..models.backbone import context_length
from ..ranks import sum_over_ranks
from ..rewards.shaping import token_rewards
from ..rl.critics import CRITICS, Context, Critic, gae_of, with_targets
from ..rl.custom import checked_like
from ..rl.judge import Scores
from ..rl.pacing import CriticPacing, UpdateGuard
from ..rl.reference import KLPenalty
from ..rl.rollout import Rollout, Sample
from ..rl.scorer import Scored
from .arguments import default_args
from .companions import ModelSource, head_of
from .online import OnlineTrainer
from .ppo_config import PPOConfig


class PPOTrainer(OnlineTrainer):
    """Proximal policy optimisation for causal language models. It takes every argument of `trl.GRPOTrainer`, and:

    Args:
        value_model: The start of a separate critic, as an id, path or model: a causal LM, a reward model or a critic
            trained earlier. By default, the policy.
        advantage_func: `(rewards, values, mask) -> advantages`, each (B, T), in the place of GAE.
        kl_func: `(logps, ref_logps) -> KL`, each (B, T), in the place of `kl_estimator`.
        **kwargs: `ref_model`, `token_reward_funcs`, `policy_loss_func` and `eval_metrics`, as in `OnlineTrainer`.
    """

    method, paper = "PPO", ("Proximal Policy Optimization Algorithms", "1707.06347")
    args: PPOConfig

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: object = None,
        args: PPOConfig | None = None,
        *rest: Any,
        value_model: ModelSource | None = None,
        advantage_func: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        kl_func: Callable[[Tensor, Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, PPOConfig, model)
        if value_model is not None and args.critic != "separate":
            raise ValueError(f"`value_model` needs `critic='separate'`, not {args.critic!r}.")
        self.advantage_func, self.kl = advantage_func, KLPenalty(args, kl_func)
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        self.critic, self.guard = self._new_critic(model, value_model), UpdateGuard(args, self.metrics)
        self.pacing = CriticPacing(args, self.minibatches, self.critic, self.guard)
        self.add_callback(self.pacing)
        self.checkpoints.parts += [self.critic, self.kl, self.guard]
        self.checkpoints.other_models.append(self.critic)

    @property
    def beta(self) -> float:
        return self.kl.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self.kl.beta = beta

    def make_rollout(self, samples: list[Sample], learns: bool) -> Rollout:
        rollout, scores = self.judge.score(samples, learns)  # with the EOS penalty, normalised and clipped
        rollout = self.with_logps(rollout, self._needs_old_logps(learns), self.critic.watcher())
        rollout = replace(rollout, rewards=self._rewards(rollout, scores, learns))
        values = self.critic.values(rollout, self.plan, learns, self.pacing.is_warming_up)  # it may learn here
        if self.args.critic != "none":
            rollout = with_targets(rollout, values, self.args, self.metrics)
        if learns:
            self.guard.has_stopped = False
        return self.with_advantages(rollout, self._advantages(rollout, values, scores))

    def _needs_old_logps(self, learns: bool) -> bool:
        """Without a KL to pay, they can wait for the first update, if that meets every row."""
        can_wait = not learns or (self.plan.is_epoch_one_update and self.minibatches.is_in_first_update)
        return self.reference is not None or not can_wait

    def _rewards(self, rollout: Rollout, scores: Scores, learns: bool) -> Tensor:
        """Each token pays for its KL and earns its own reward, and the last one earns the score."""
        mask, adapts = rollout.judged_mask, learns and not self.pacing.is_warming_up
        rewards = token_rewards(scores.last, self.kl.in_rewards(rollout, self.metrics, adapts), mask)
        if scores.dense is not None:
            self.metrics.note("objective/token_rewards", mean_of_sums(scores.dense, mask, sum_over_ranks))
            rewards += scores.dense / scores.scaled.token_unit
        return whiten(rewards, mask, True, sum_over_ranks) if self.args.whiten_rewards else rewards

    def _advantages(self, rollout: Rollout, values: Tensor, scores: Scores) -> Tensor:
        args, mask = self.args, rollout.judged_mask
        if self.advantage_func:
            advantages = self.advantage_func(rollout.rewards, values[:, :-1].where(mask, 0.0), mask)
            advantages = checked_like(advantages, mask, "advantage_func")
        else:
            advantages, _ = gae_of(rollout, values, args)
        if args.whiten_advantages:
            # Where the scores hardly differ, the advantages are the critic's noise, which must not grow to full size.
            return whiten(advantages, mask, sum_over_ranks=sum_over_ranks, damping=scores.scaled.missing_variance)
        has_baseline = args.critic != "none" or args.reward_normalization != "none"
        if args.whiten_advantages is None and has_baseline and scores.scaled.is_flat:
            # No completion did better than another, so none should gain or lose by the baseline's error.
            return (advantages - masked_mean(advantages, mask, sum_over_ranks)).where(mask, 0.0)
        return advantages

    def loss(self, part: Rollout, scored: Scored) -> Tensor:
        if self.minibatches.is_in_first_update and not part.is_stale:
            # The policy has not moved yet, so the ratio is 1 whatever rounding two passes differ by.
            self.minibatches.keep_as_old(part, scored.logps)
            part = replace(part, old_logps=None)
        loss = self.policy_loss(part, scored, beta=0.0)  # or TRL adds a KL term of its own
        log_ratio = scored.logps - (scored.logps.detach() if part.old_logps is None else part.old_logps)
        self.guard.watch(loss, log_ratio, part.mask)
        kl = self.kl.in_loss(part, scored.logps, log_ratio) / self.plan.per_update(part.tokens)
        return loss + kl + self.critic.loss(part, scored, self.plan)

    def share(self, part: Rollout, batch: Rollout) -> float:
        if self.loss_type not in ("dapo", "cispo"):
            return super().share(part, batch)
        # TRL's entropy bonus is a mean over the micro-batch, and so would depend on how rows are split.
        return int(part.mask.sum()) / self.plan.per_update(part.tokens) * self.plan.accumulation

    def eval_loss(self, model: nn.Module, rollout: Rollout) -> Tensor:
        """Minus what PPO maximises: the rewards less beta times the KL. The surrogate of a fresh sample is always 0."""
        noted, names = self.metrics.means(), ("scores", "token_rewards", "kl")
        score, dense, kl = np.nan_to_num([noted.get(f"objective/{name}", 0) for name in names])
        return rollout.rewards.new_tensor(self.beta * kl - score - dense)

    def _new_critic(self, given: ModelSource, value_model: ModelSource | None) -> Critic:
        head = head_of(given, self.args) if value_model is None and self.args.critic != "none" else None
        start = self.model if value_model is None else value_model
        context = Context(
            self.args,
            self.model,
            self.scorer,
            self.engine,
            self.metrics,
            self.new_optimizer,
            step=lambda: self.state.global_step + 1,
            separate_model=lambda: self.companions.value_model(start, head),
            head=head,
        )
        critic = CRITICS[self.args.critic](context)
        if critic.model and context_length(critic.model.config) < self.positions:
            self.check_lengths(context_length(critic.model.config))
        return critic
