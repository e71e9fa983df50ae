"""How PPO's critic learns: its targets, its loss and its updates."""

from typing import Any

import torch
from torch import Tensor

from ..advantages import adaptive_lam, gae
from ..fast.scoring import is_fast
from ..losses import clipped_value_loss
from ..rl.batch import Batch, policy_mask, row_count
from .critic import Critic
from .means import Means
from .ppo_checkpoints import PPOCheckpoints
from .sampling import NO_GRAD_ROOM


class CriticUpdates(PPOCheckpoints):
    """Values here are (B, T + 1): of the state before each token of a completion, and after the last."""

    _means: Means  # over the current update
    _shared_values: Tensor | None = None

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, **kwargs: Any
    ) -> Any:
        """TRL's forward pass. A shared head reads the policy's, and leaves its values in `self._shared_values`."""
        if not (self.critic and self.critic.is_shared) or model is self.ref_model:
            return super()._get_per_token_logps_and_entropies(model, ids, mask, width, **kwargs)
        values, read = [], self.critic.read

        def watched(**inputs: Any) -> Any:
            output = model(**inputs)
            values.append(read(output.hidden, width))
            return output

        results = super()._get_per_token_logps_and_entropies(watched, ids, mask, width, **kwargs)
        self._shared_values = torch.cat(values)
        return results

    def _gae(self, batch: Batch, values: Tensor, lam: float | None = None) -> tuple[Tensor, Tensor]:
        """Advantages and returns, under `lam` or else the policy's lambda."""
        args, mask = self.args, policy_mask(batch)
        policy_lam = adaptive_lam(mask, args.adaptive_lam_alpha) if args.adaptive_lam_alpha else args.lam
        final_values = values.gather(1, batch["completion_mask"].sum(dim=1, keepdim=True))[:, 0]
        final_values = final_values.where(batch["truncated"] & args.bootstrap_truncated, 0.0)
        return gae(batch["rewards"], values[:, :-1], mask, args.gamma, policy_lam if lam is None else lam, final_values)

    def _targets(self, batch: Batch, values: Tensor) -> Batch:
        return {"old_values": values[:, :-1], "returns": self._gae(batch, values, self.args.value_lam)[1]}

    def _value_loss(self, values: Tensor, part: Batch) -> Tensor:
        mask = self._judged_mask(part)
        losses, clipped = clipped_value_loss(
            values[:, :-1], part["old_values"], part["returns"], self.args.cliprange_value
        )
        self._means.add("loss/value", losses, mask)
        self._means.add("value/clip_ratio", clipped, mask)
        tokens = self._tokens_per_update(part, "critic_tokens" if "critic_tokens" in part else "num_items_in_batch")
        return self.args.vf_coef * losses.where(mask, 0.0).sum() / tokens

    def _value_and_fit(self, critic: Critic, batch: Batch, fits: bool) -> Tensor:
        """Add the critic's targets to `batch`, fit it to them if it `fits`, and return its values from before that."""
        if "is_demo" in batch:
            batch["critic_tokens"] = self._sum_over_ranks(self._judged_mask(batch).sum())
        rows = torch.arange(row_count(batch), device=self.accelerator.device)
        values = torch.zeros(len(rows), batch["completion_ids"].size(1) + 1, device=rows.device)
        # If the first update covers the rollout, its forward passes are the ones that give the old values.
        is_one_update = self.args.steps_per_generation == self.args.gradient_accumulation_steps
        if critic.is_shared and "is_stale" not in batch:  # the policy has just scored these rows
            assert self._shared_values is not None
            batch |= self._targets(batch, values := self._shared_values)
        elif not (fits and is_one_update):
            with torch.no_grad(), self.clock.phase("values"):
                for part in self._passes(batch | {"row": rows}, NO_GRAD_ROOM * self.tokens_per_pass):
                    values[part["row"], : part["completion_ids"].size(1) + 1] = critic.values(part)
            batch |= self._targets(batch, values)
        rollout = batch | {"row": rows}
        for _ in range((self.args.value_num_iterations or self.num_iterations) if fits else 0):
            rollout = self._shuffled(rollout)
            with self.clock.phase("critic"):
                self._critic_epoch(critic, rollout, values)
            if "returns" not in batch:
                batch |= self._targets(batch, values)
                rollout |= {name: batch[name][rollout["row"]] for name in ("old_values", "returns")}
        return values

    def _critic_epoch(self, critic: Critic, rollout: Batch, old_values: Tensor) -> None:
        """One sweep of updates. If `rollout` has no targets yet, this fills in `old_values`."""
        for step in range(self.args.steps_per_generation):
            if critic.model and is_fast(critic.model.pretrained_model):
                self._reserve_for_update(critic.optimizer)
            for part in self._passes(self._micro_batch(rollout, step), self.tokens_per_pass):
                values = critic.values(part)
                if "returns" not in part:
                    old_values[part["row"], : values.size(1)] = values.detach()
                    part |= self._targets(part, values.detach())
                self._value_loss(values, part).backward()
            if (step + 1) % self.args.gradient_accumulation_steps == 0:
                critic.step(skip="loss/value" not in self._log_means())

    def _log_means(self) -> dict[str, float]:
        """Log and return the means for the update just computed. There are none if it had no tokens."""
        means = self._means.pop()
        for name, mean in means.items():
            self._record(name, mean)
        return means
