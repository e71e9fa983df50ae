"""PPO with a critic.

A rollout moves one way: prompts -> sample -> score -> shape rewards -> advantages -> update. `OnlineTrainer` does the
first three, `CriticUpdates` fits the critic, and TRL computes the clipped surrogate. This file holds the rest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..advantages import explained_variance, gae, masked_mean, whiten
from ..losses import kl_estimate
from ..losses.kl import adapt_kl_coefficient
from ..models.backbone import context_length
from ..overrides import replaced
from ..rewards.shaping import credit_to_policy, token_rewards
from ..rl.batch import Batch, policy_mask
from .arguments import default_args
from .critic import Critic
from .critic_updates import CriticUpdates
from .custom import checked_like
from .means import Means
from .ppo_config import PPOConfig


class PPOTrainer(CriticUpdates):
    """Proximal policy optimisation for causal language models. It takes every argument of `trl.GRPOTrainer`, and:

    Args:
        value_model: The start of a separate critic, as an id, path or model: a causal LM, a reward model or a critic
            trained earlier. By default, the policy.
        advantage_func: `(rewards, values, mask) -> advantages`, each (B, T), in the place of GAE.
        kl_func: `(logps, ref_logps) -> KL`, each (B, T), in the place of `kl_estimator`.
        **kwargs: `ref_model`, `token_reward_funcs`, `policy_loss_func` and `eval_metrics`, as in `OnlineTrainer`.
    """

    _name = "PPO"
    _tag_names = ["trl", "trl-ext", "ppo"]  # noqa: RUF012
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012
    reshuffles_each_epoch = takes_token_rewards = True

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        *rest: Any,
        value_model: Any = None,
        advantage_func: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        kl_func: Callable[[Tensor, Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, PPOConfig, model)
        if value_model is not None and args.critic != "separate":
            raise ValueError(f"`value_model` needs `critic='separate'`, not {args.critic!r}.")
        if kl_func and (args.changed("kl_estimator") or not args.beta):
            raise ValueError("`kl_func` takes the place of `kl_estimator`, and needs `beta` above 0.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        self.advantage_func, self.kl_func = advantage_func, kl_func
        self.critic = None if args.critic == "none" else Critic(self, model, value_model)
        if self.critic and self.critic.model and context_length(self.critic.model.config) < self.positions:
            self._check_lengths(context_length(self.critic.model.config))
        self._means = Means()
        self._policy_loss = torch.zeros((), device=self.accelerator.device)

    # From scores to advantages

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(inputs)  # scores, with the EOS penalty, normalised and clipped
        if "old_per_token_logps" not in batch:
            batch["old_per_token_logps"] = self._policy_logps(batch)
        batch["rewards"] = self._shape_rewards(batch)
        batch["advantages"] = self._advantages(batch)
        self._metrics[self._mode].pop("frac_reward_zero_std")  # TRL's, about groups
        self._note_advantages(batch)
        if self.model.training:
            self._stopped_early = False
        return batch

    def _shape_rewards(self, batch: Batch) -> Tensor:
        """Each token pays for its KL and earns its own reward, and the last one earns the score."""
        args, mask = self.args, self._judged_mask(batch)
        kl = torch.zeros_like(batch["old_per_token_logps"])
        if self.beta:
            kl = self._kl(batch["old_per_token_logps"], batch)
            mean_kl = self._record_sum("objective/kl", kl, mask)
            self._record("objective/beta", self.beta)
        rewards = token_rewards(batch["scores"], kl * (self.beta if args.kl_placement == "reward" else 0.0), mask)
        if self.token_reward_funcs:
            dense = credit_to_policy(self._dense_rewards(batch), mask)
            self._record_sum("objective/token_rewards", dense, mask)
            rewards += dense / self._scaled.token_unit
        if args.kl_target and self.model.training and not self._is_warming_up:
            self.beta = adapt_kl_coefficient(self.beta, mean_kl, args.kl_target, len(self._scores), args.kl_horizon)
        if args.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, sum_over_ranks=self._sum_over_ranks)
        return rewards

    def _kl(self, logps: Tensor, batch: Batch) -> Tensor:
        if self.kl_func:
            return checked_like(self.kl_func(logps, batch["ref_per_token_logps"]), policy_mask(batch), "kl_func")
        return kl_estimate(logps, batch["ref_per_token_logps"], self.args.kl_estimator)

    def _record_sum(self, name: str, x: Tensor, mask: Tensor) -> float:
        """Log and return `x` summed over each completion and averaged over completions."""
        mean = float(masked_mean(x.where(mask, 0.0).sum(dim=1), mask.any(dim=1), self._sum_over_ranks))
        self._record(name, mean)
        return mean

    def _advantages(self, batch: Batch) -> Tensor:
        args, mask, rewards = self.args, self._judged_mask(batch), batch["rewards"]
        if self.critic is None:
            advantages, _ = gae(rewards, torch.zeros_like(rewards), mask, args.gamma, lam=1.0)
        else:
            # A separate critic learns here, so that its gradients are gone before the policy's are made.
            fits = self.model.training and (self._is_warming_up or not self.critic.is_shared)
            advantages, _ = self._gae(batch, self._value_and_fit(self.critic, batch, fits))
            explained = explained_variance(batch["old_values"], batch["returns"], mask, self._sum_over_ranks)
            self._record("value/explained_variance", explained)
        if self.advantage_func:
            values = batch.get("old_values", torch.zeros_like(rewards)).where(mask, 0.0)
            advantages = checked_like(self.advantage_func(rewards, values, mask), mask, "advantage_func")
        has_baseline = self.critic is not None or args.reward_normalization != "none"
        if args.whiten_advantages:
            # Where the scores hardly differ, the advantages are the critic's noise, which must not grow to full size.
            damping = self._scaled.missing_variance
            advantages = whiten(advantages, mask, sum_over_ranks=self._sum_over_ranks, damping=damping)
        elif args.whiten_advantages is None and has_baseline and self._scaled.is_flat:
            # No completion did better than another, so none should gain or lose by the baseline's error.
            advantages = (advantages - masked_mean(advantages, mask, self._sum_over_ranks)).where(mask, 0.0)
        return self._with_demo_advantage(advantages, batch)

    # The policy's updates

    def _share(self, part: Batch, micro_batch: Batch) -> float:
        if self.loss_type not in ("dapo", "cispo"):
            return super()._share(part, micro_batch)
        # TRL's entropy bonus is a mean over the micro-batch, and so would depend on how rows are split.
        return float(policy_mask(part).sum() / self._tokens_per_update(part)) * self.args.gradient_accumulation_steps

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if self._stopped_early or self._is_warming_up:
            return torch.zeros((), device=self.accelerator.device)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _pass_loss(self, model: Any, part: Batch, share: float) -> Tensor:
        if self._step_in_rollout < self.args.gradient_accumulation_steps and "is_stale" not in part:
            # The policy has not moved yet, so the ratio is 1 whatever rounding two passes differ by.
            part = {name: value for name, value in part.items() if name != "old_per_token_logps"}
        with replaced(self, beta=0.0):  # or TRL adds a KL term of its own
            loss = super()._pass_loss(model, part, share)
        logps, mask = self._logps, policy_mask(part)
        log_ratio = logps - part.get("old_per_token_logps", logps.detach())
        self._means.add("policy/ratio", log_ratio.exp(), mask)
        self._means.add("policy/approx_kl", log_ratio.expm1() - log_ratio, mask)
        self._policy_loss += loss.detach()

        if self.beta and self.args.kl_placement == "loss":
            kl = self._kl(logps, part) * (log_ratio.exp() if self.args.use_bias_correction_kl else 1.0)
            loss = loss + self.beta * kl.where(mask, 0.0).sum() / self._tokens_per_update(part)
        return loss if self._shared_values is None else loss + self._value_loss(self._shared_values, part)

    def _accepts_update(self) -> bool:
        """Whether the gradients just made may be applied. Every rank gives the same answer."""
        if self._is_warming_up:
            self._hold_schedule()
            return False
        means = self._log_means()
        if means:
            self._record("loss/policy", self.accelerator.reduce(self._policy_loss, "mean"))
            self._stopped_early = not means["policy/approx_kl"] <= (self.args.max_approx_kl or np.inf)
        self._policy_loss.zero_()
        skip = not means or self._stopped_early or not means["policy/ratio"] <= (self.args.ratio_threshold or np.inf)
        self._record("policy/skipped_updates", skip)
        if self.critic and self.critic.is_shared:
            self.critic.step(skip or "loss/value" not in means)
        return not skip

    def _eval_loss(self, model: Any, batch: Batch) -> Tensor:
        """Minus what PPO maximises: the rewards less beta times the KL. The surrogate of a fresh sample is always 0."""
        score, dense, kl = (
            np.nan_to_num(self._metrics["eval"].get(f"objective/{name}", [0.0])[-1]).item()
            for name in ("scores", "token_rewards", "kl")
        )
        return torch.tensor(self.beta * kl - score - dense, device=self.accelerator.device)
