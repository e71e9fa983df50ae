"""When the policy learns: PPO's waits for its critic to warm up, and passes over updates that go too far."""

import copy
import math
import warnings
from typing import TYPE_CHECKING

from accelerate.utils import reduce
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback

from ..metrics import Means, Metrics
from ..stateful import Plain, Stateful
from . import schedules
from .critics import Critic
from .minibatches import Minibatches
from .plan import BatchPlan

if TYPE_CHECKING:
    from ..trainers.ppo_config import PPOConfig


class Pacing:
    """Every update is made. That is GRPO's way, and the interface."""

    @property
    def is_warming_up(self) -> bool:
        return False

    @property
    def is_paused(self) -> bool:
        """Whether the present micro-batch is passed over."""
        return False

    def start(self, updates: int) -> None:
        """Called before a run of so many `updates`, and before any checkpoint is loaded."""

    def policy_updates(self, plan: BatchPlan, updates: int) -> int:
        """Check that `plan` suits a run of so many `updates`, and say how many of them move the policy."""
        return updates

    def stretch(self, updates: int) -> None:
        """An open loop has learnt how many `updates` its run has."""

    def follow_evaluation(self, figures: dict[str, float]) -> None:
        """Called after each evaluation on which a schedule may move."""

    def accepts_update(self) -> bool:
        """Called once for each update, after its forward passes. Every rank must give the same answer."""
        return True


class UpdateGuard(Stateful):
    """Applies `max_approx_kl` and `ratio_threshold`.

    Attributes:
        has_stopped: Whether `max_approx_kl` has ended the present rollout.
    """

    def __init__(self, args: "PPOConfig", metrics: Metrics) -> None:
        self.args, self.metrics, self.has_stopped = args, metrics, False
        self._means = Means()
        self._loss: Tensor | float = 0.0

    def check(self, plan: BatchPlan) -> None:
        if self.args.max_approx_kl and plan.updates == 1 and not (self.args.ray_producers and self.args.max_staleness):
            raise ValueError(
                "`max_approx_kl` ends a rollout's later updates, and there is only one for each rollout. Raise "
                "`num_iterations` or the size of a rollout, or leave it out."
            )

    def watch(self, loss: Tensor, log_ratio: Tensor, mask: Tensor) -> None:
        """Count a pass towards the present update."""
        self._means.add("policy/ratio", log_ratio.exp(), mask)
        self._means.add("policy/approx_kl", log_ratio.expm1() - log_ratio, mask)
        self._loss = self._loss + loss.detach()

    def accepts(self) -> bool:
        """End the update, and say whether it may be applied. Every rank gives the same answer."""
        means, loss, self._loss = self._means.pop(), self._loss, 0.0
        if means:  # there are none if it had no tokens
            self.metrics.note_all(means | {"loss/policy": reduce(loss, "mean")})
            self.has_stopped = not means["policy/approx_kl"] <= (self.args.max_approx_kl or math.inf)
        skips = not means or self.has_stopped or not means["policy/ratio"] <= (self.args.ratio_threshold or math.inf)
        self.metrics.note("policy/skipped_updates", skips)
        return not skips

    def state(self) -> Plain:
        return {"stopped_early": self.has_stopped}

    def restore(self, state: Plain) -> None:
        self.has_stopped = state["stopped_early"]


class CriticPacing(Pacing, TrainerCallback):
    """Keeps a critic in step with the policy. As a callback, it holds the policy's schedule still during warm-up."""

    def __init__(self, args: "PPOConfig", minibatches: Minibatches, critic: Critic, guard: UpdateGuard) -> None:
        self.args, self.minibatches, self.critic, self.guard = args, minibatches, critic, guard

    @property
    def is_warming_up(self) -> bool:
        return 0 < self.minibatches.rollouts <= self.args.critic_warmup_steps

    @property
    def is_paused(self) -> bool:
        return self.is_warming_up or self.guard.has_stopped

    def start(self, updates: int) -> None:
        self.critic.start(updates)

    def stretch(self, updates: int) -> None:
        if self.critic.learner:
            self.critic.learner.stretch(updates)

    def follow_evaluation(self, figures: dict[str, float]) -> None:
        if self.critic.learner:
            self.critic.learner.follow_evaluation(figures)

    def accepts_update(self) -> bool:
        if self.is_warming_up:
            return False
        self.critic.end_update(is_accepted := self.guard.accepts())
        return is_accepted

    def policy_updates(self, plan: BatchPlan, updates: int) -> int:
        self.guard.check(plan)
        taken = self.args.critic_warmup_steps * plan.updates
        outcome = f"`critic_warmup_steps` takes {taken} updates of the run's {updates}, so the policy never trains."
        if taken > updates:
            raise ValueError(f"{outcome} Lower it, or train for longer.")
        if taken == updates:  # a way to fit a critic alone
            warnings.warn(outcome, stacklevel=1)
        return max(updates - taken, 1)

    def on_optimizer_step(self, *args: object, lr_scheduler: LRScheduler, **kwargs: object) -> None:
        if self.is_warming_up:
            self._before = copy.deepcopy(lr_scheduler.state_dict()), list(map(dict, schedules.groups_of(lr_scheduler)))

    def on_step_end(self, *args: object, lr_scheduler: LRScheduler, **kwargs: object) -> None:
        if self.is_warming_up:
            lr_scheduler.load_state_dict(self._before[0])
            for group, before in zip(schedules.groups_of(lr_scheduler), self._before[1], strict=True):
                group.update(before)
