"""PPO with a critic.

A rollout moves one way: prompts -> sample -> score -> shape rewards -> advantages -> update. `OnlineTrainer` does the
first three, and TRL computes the clipped surrogate. This file holds the rest.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..advantages import explained_variance, gae, masked_mean, whiten
from ..losses import clipped_value_loss, kl_estimate
from ..losses.kl import adapt_kl_coefficient
from ..models.backbone import context_length
from ..overrides import replaced
from ..rewards.shaping import token_rewards
from ..rollout.batch import Batch, policy_mask, row_count, whole_rows
from .base import default_args
from .critic import Critic
from .means import Means
from .ppo_checkpoints import PPOCheckpoints
from .ppo_config import PPOConfig
from .sampling import NO_GRAD_ROOM


class PPOTrainer(PPOCheckpoints):
    """Proximal policy optimisation for causal language models. It takes every argument of `trl.GRPOTrainer`, and:

    Args:
        value_model: The start of a separate critic, as an id, path or model: a causal LM, a reward model or a critic
            trained earlier. By default, the policy.
        ref_model: The reference for the KL, as an id, path or model. By default, the policy as it is now.
    """

    _name = "PPO"
    _tag_names = ["trl", "trl-ext", "ppo"]  # noqa: RUF012
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012
    reshuffles_each_epoch = True

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        *rest: Any,
        value_model: Any = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, PPOConfig, model)
        if value_model is not None and args.critic != "separate":
            raise ValueError(f"`value_model` needs `critic='separate'`, not {args.critic!r}.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        self.critic = None if args.critic == "none" else Critic(self, model, value_model)
        if self.critic and self.critic.model and context_length(self.critic.model.config) < self.positions:
            self._check_lengths(context_length(self.critic.model.config))
        self._means = Means()  # over the current update
        self._policy_loss = torch.zeros((), device=self.accelerator.device)

    # From scores to advantages

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(inputs)  # scores, with the EOS penalty, normalised and clipped
        if "old_per_token_logps" not in batch:
            self._score_with_policy(batch)
        self._add_advantages(batch, self._shape_rewards(batch))
        self._metrics[self._mode].pop("frac_reward_zero_std")  # TRL's, about groups
        if self.model.training:
            self._stopped_early = False
            if self.critic and not self.critic.is_shared:
                self._fit_separate_critic(self.critic, batch)
        return batch

    def _shape_rewards(self, batch: Batch) -> Tensor:
        """Each token pays for its KL, and the last one earns the score."""
        args, mask = self.args, policy_mask(batch)
        kl = torch.zeros_like(batch["old_per_token_logps"])
        if self.ref_model is not None:
            kl = kl_estimate(batch["old_per_token_logps"], batch["ref_per_token_logps"], args.kl_estimator)
            mean_kl = float(masked_mean(kl.where(mask, 0.0).sum(dim=1), mask.any(dim=1), self._sum_over_ranks))
            self._record("objective/kl", mean_kl)
            self._record("objective/beta", self.beta)
        rewards = token_rewards(batch["scores"], kl * (self.beta if args.kl_placement == "reward" else 0.0), mask)
        if args.kl_target and self.model.training:
            self.beta = adapt_kl_coefficient(self.beta, mean_kl, args.kl_target, len(self._scores), args.kl_horizon)
        if args.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, sum_over_ranks=self._sum_over_ranks)
        return rewards

    def _add_advantages(self, batch: Batch, rewards: Tensor) -> None:
        args, mask = self.args, policy_mask(batch)
        if self.critic is None:
            advantages, _ = gae(rewards, torch.zeros_like(rewards), mask, args.gamma, lam=1.0)
        else:
            values = self._old_values(self.critic, batch)
            final_values = values.gather(1, batch["completion_mask"].sum(dim=1, keepdim=True))[:, 0]
            final_values = final_values.where(batch["truncated"] & args.bootstrap_truncated, 0.0)
            batch["old_values"] = values = values[:, :-1]
            advantages, batch["returns"] = gae(rewards, values, mask, args.gamma, args.lam, final_values)
            explained = explained_variance(values, batch["returns"], mask, self._sum_over_ranks)
            self._record("value/explained_variance", explained)
        if args.whiten_advantages:
            advantages = whiten(advantages, mask, sum_over_ranks=self._sum_over_ranks)
        batch["advantages"] = advantages
        self._show_advantages(batch["advantages"].sum(dim=1) / mask.sum(dim=1).clamp(min=1))

    # Forward passes

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, **kwargs: Any
    ) -> Any:
        """TRL's forward pass. The policy's log-probs, and a shared head's values, are left in `self._last_pass`."""
        values = []

        def watched(**inputs: Any) -> Any:
            output = model(**inputs)
            if self.critic and self.critic.is_shared and model is not self.ref_model:
                values.append(self.critic.read(output.hidden, width))
            return output

        results = super()._get_per_token_logps_and_entropies(watched, ids, mask, width, **kwargs)
        if model is not self.ref_model:
            self._last_pass = (results[0], torch.cat(values) if values else None)
        return results

    @torch.no_grad()
    def _score_with_policy(self, batch: Batch) -> None:
        extras = {name: batch.get(name) for name in ("images", "sampling_mask")}
        (ids, mask), width = whole_rows(batch), batch["completion_ids"].size(1)
        batch["old_per_token_logps"], *_ = self._get_per_token_logps_and_entropies(
            self.model, ids, mask, width, **extras
        )

    @torch.no_grad()
    def _old_values(self, critic: Critic, batch: Batch) -> Any:
        if critic.is_shared:
            return self._last_pass[1]
        with self.clock.phase("values"):
            values = torch.zeros(row_count(batch), batch["completion_ids"].size(1) + 1, device=self.accelerator.device)
            numbered = batch | {"row": torch.arange(row_count(batch), device=values.device)}
            for part in self._passes(numbered, NO_GRAD_ROOM * self.tokens_per_pass):
                values[part["row"], : part["completion_ids"].size(1) + 1] = critic.values(part)
            return values

    # Updates

    def _tokens_per_update(self, batch: Batch) -> Tensor:
        """What each rank divides its sums by, so that every token of the rollout weighs the same."""
        updates = self.args.steps_per_generation // self.args.gradient_accumulation_steps
        return batch["num_items_in_batch"].clamp(min=1) / (updates * self.accelerator.num_processes)

    def _share(self, part: Batch, micro_batch: Batch) -> float:
        if self.loss_type not in ("dapo", "cispo"):
            return super()._share(part, micro_batch)
        # TRL's entropy bonus is a mean over the micro-batch, and so would depend on how rows are split.
        return float(policy_mask(part).sum() / self._tokens_per_update(part)) * self.args.gradient_accumulation_steps

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if self._stopped_early:
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _pass_loss(self, model: Any, part: Batch, share: float) -> Tensor:
        if self._step_in_rollout < self.args.gradient_accumulation_steps:
            # The policy has not moved yet, so the ratio is 1 whatever rounding two passes differ by.
            part = {name: value for name, value in part.items() if name != "old_per_token_logps"}
        with replaced(self, beta=0.0):  # or TRL adds a KL term of its own
            loss = super()._pass_loss(model, part, share)
        (logps, values), mask = self._last_pass, policy_mask(part)
        del self._last_pass
        log_ratio = logps - part.get("old_per_token_logps", logps.detach())
        self._means.add("policy/ratio", log_ratio.exp(), mask)
        self._means.add("policy/approx_kl", log_ratio.expm1() - log_ratio, mask)
        self._policy_loss += loss.detach()

        if self.beta and self.args.kl_placement == "loss":
            kl = kl_estimate(logps, part["ref_per_token_logps"], self.args.kl_estimator)
            kl = kl * log_ratio.exp() if self.args.use_bias_correction_kl else kl
            loss = loss + self.beta * kl.where(mask, 0.0).sum() / self._tokens_per_update(part)
        return loss if values is None else loss + self._value_loss(values, part)

    def _value_loss(self, values: Tensor, part: Batch) -> Tensor:
        mask = policy_mask(part)
        losses, clipped = clipped_value_loss(
            values[:, :-1], part["old_values"], part["returns"], self.args.cliprange_value
        )
        self._means.add("loss/value", losses, mask)
        self._means.add("value/clip_ratio", clipped, mask)
        return self.args.vf_coef * losses.where(mask, 0.0).sum() / self._tokens_per_update(part)

    def _fit_separate_critic(self, critic: Critic, rollout: Batch) -> None:
        """All of the critic's updates for this rollout. Its gradients are gone before the policy's are made."""
        with self.clock.phase("critic"):
            for _ in range(self.num_iterations):
                rollout = self._shuffled(rollout)
                for step in range(self.args.steps_per_generation):
                    for part in self._passes(self._micro_batch(rollout, step), self.tokens_per_pass):
                        self._value_loss(critic.values(part), part).backward()
                    if (step + 1) % self.args.gradient_accumulation_steps == 0:
                        critic.step(skip=not self._log_update())

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            skip = self._should_skip(self._log_update())
            self._record("policy/skipped_updates", skip)
            if skip:  # optimisers pass over a weight that has no gradient
                model.zero_grad()
            if self.critic and self.critic.is_shared:
                self.critic.step(skip)
        return loss

    def _should_skip(self, means: dict[str, float]) -> bool:
        if not means:
            return True
        self._stopped_early = not means["policy/approx_kl"] <= (self.args.max_approx_kl or np.inf)
        return self._stopped_early or not means["policy/ratio"] <= (self.args.ratio_threshold or np.inf)

    def _eval_loss(self, model: Any, batch: Batch) -> Tensor:
        """Minus what PPO maximises: the score less beta times the KL. The surrogate of a fresh sample is always 0."""
        metrics = self._metrics["eval"]
        kl = metrics["objective/kl"][-1] if self.beta else 0.0
        return torch.tensor(self.beta * kl - metrics["objective/scores"][-1], device=self.accelerator.device)

    def _log_update(self) -> dict[str, float]:
        """Log and return the means for the update just computed. There are none if it had no tokens."""
        means = self._means.pop()
        if "policy/ratio" in means:
            means["loss/policy"] = float(self.accelerator.reduce(self._policy_loss, "mean"))
        self._policy_loss.zero_()
        for name, mean in means.items():
            self._record(name, mean)
        return means
