"""What PPO and GRPO add to TRL's loss: a user's own policy loss, and the likelihood of demonstrations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rl.batch import Batch, policy_mask
from .custom import checked_like
from .minibatches import Minibatches


class AddedLosses(Minibatches):
    policy_loss_func: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's forward pass, whose log-probs are left in `self._logps`."""
        results = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self._logps = results[0]
        return results

    def _pass_loss(self, model: Any, part: Batch, share: float) -> Tensor:
        advantages, mask = part["advantages"], policy_mask(part)
        if self.policy_loss_func:  # without advantages, TRL's loss is just its entropy, KL and router terms
            part = part | {"advantages": torch.zeros_like(advantages)}
        loss, logps = super()._pass_loss(model, part, share), self._logps
        if self.policy_loss_func:
            old_logps = part.get("old_per_token_logps", logps.detach())
            losses = self.policy_loss_func(logps, old_logps, advantages.view(len(mask), -1).expand_as(mask), mask)
            loss = loss + checked_like(losses, mask, "policy_loss_func").sum() / self._tokens_per_update(part)
        if self.args.demo_loss_coef and "is_demo" in part:
            nll = -logps.where(mask & part["is_demo"][:, None], 0.0).sum()
            loss = loss + self.args.demo_loss_coef * nll / self._tokens_per_update(part, "demo_tokens")
        return loss
