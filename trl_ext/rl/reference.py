"""The frozen model that the policy is kept near, and what straying from it costs."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..advantages import mean_of_sums
from ..losses.kl import adapt_kl_coefficient, kl_estimate
from ..metrics import Metrics
from ..models.sharding import whole
from ..ranks import sum_over_ranks
from ..stateful import Plain, Stateful
from .custom import checked_like
from .rollout import Rollout

if TYPE_CHECKING:
    from ..trainers.ppo_config import PPOConfig

_FILE = "reference.safetensors"


class Reference(Stateful):
    """Checkpoints carry the weights named in `saved`: those that came from the policy, and cannot be rebuilt."""

    def __init__(self, model: nn.Module, saved: Collection[str] = (), writes: bool = True) -> None:
        self.model, self._saved, self._writes = model, saved, writes

    def save(self, folder: Path) -> None:
        gathered = ((name, whole(weight)) for name, weight in self.model.named_parameters() if name in self._saved)
        if weights := {name: weight.cpu().contiguous() for name, weight in gathered if self._writes}:
            save_file(weights, folder / _FILE)

    def load(self, folder: Path) -> None:
        if self._saved and (folder / _FILE).exists():
            saved = load_file(folder / _FILE)
            for name, weight in self.model.named_parameters():
                # The policy that this run was given may have rounder embeddings than the one that was saved.
                if name in saved and saved[name].itemsize > weight.itemsize and not isinstance(weight, DTensor):
                    weight.data = weight.data.to(saved[name].dtype)
            self.model.load_state_dict(saved, strict=False)


class KLPenalty(Stateful):
    """`beta` times each token's KL to the reference, in PPO's rewards or in its loss."""

    def __init__(self, args: "PPOConfig", kl_func: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        if kl_func and (args.changed("kl_estimator") or not args.beta):
            raise ValueError("`kl_func` takes the place of `kl_estimator`, and needs `beta` above 0.")
        self.args, self.kl_func, self.beta = args, kl_func, args.beta

    def in_rewards(self, rollout: Rollout, metrics: Metrics, adapts: bool) -> Tensor:
        """(B, T), what each token pays. If it `adapts`, `beta` then moves towards `kl_target`."""
        args, beta = self.args, self.beta
        if rollout.old_logps is None or rollout.ref_logps is None:
            return torch.zeros_like(rollout.rewards)
        kl = self._kl(rollout.old_logps, rollout.ref_logps, rollout.mask)
        mean = float(mean_of_sums(kl, rollout.judged_mask, sum_over_ranks))
        metrics.note_all({"objective/kl": mean, "objective/beta": beta})
        if args.kl_target and adapts:
            self.beta = adapt_kl_coefficient(
                beta, mean, args.kl_target, len(rollout) * args.world_size, args.kl_horizon
            )
        return kl * (beta if args.kl_placement == "reward" else 0.0)

    def in_loss(self, part: Rollout, logps: Tensor, log_ratio: Tensor) -> Tensor | float:
        """The sum over the tokens of `part`."""
        if part.ref_logps is None or self.args.kl_placement != "loss":
            return 0.0
        kl = self._kl(logps, part.ref_logps, part.mask) * (log_ratio.exp() if self.args.use_bias_correction_kl else 1.0)
        return self.beta * kl.where(part.mask, 0.0).sum()

    def _kl(self, logps: Tensor, ref_logps: Tensor, mask: Tensor) -> Tensor:
        if self.kl_func:
            return checked_like(self.kl_func(logps, ref_logps), mask, "kl_func")
        return kl_estimate(logps, ref_logps, self.args.kl_estimator)

    def state(self) -> Plain:
        return {"beta": self.beta}

    def restore(self, state: Plain) -> None:
        if self.args.kl_target:
            self.beta = state["beta"]
