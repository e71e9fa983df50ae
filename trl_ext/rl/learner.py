"""The optimiser and schedule of a critic's weights, with their file."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate.utils import reduce
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from ..metrics import Metrics
from ..models.engine import check_gradients
from ..models.sharding import whole
from . import schedules

if TYPE_CHECKING:
    from ..trainers.ppo_config import PPOConfig

NewOptimizer = Callable[[nn.Module, "PPOConfig"], torch.optim.Optimizer]

_FILE = "critic_optimizer.pt"
_OWN_SETTINGS = (
    *("learning_rate", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs"),
    *("adam_beta1", "adam_beta2", "weight_decay", "max_grad_norm"),
)


class Learner:
    """Trains `module` beside a run of so many `policy_updates`, with each `value_*` setting for its namesake."""

    def __init__(
        self, module: nn.Module, args: "PPOConfig", new_optimizer: NewOptimizer, policy_updates: int, is_sharded: bool
    ) -> None:
        self.module, self.args, self._is_sharded = module, copy.copy(args), is_sharded
        if args.value_lr_scheduler_type not in (None, args.lr_scheduler_type):
            self.args.lr_scheduler_kwargs = None
        for name in _OWN_SETTINGS:
            if (value := getattr(args, f"value_{name}")) is not None:
                setattr(self.args, name, value)
        self.optimizer = new_optimizer(module, self.args)
        self.scheduler = schedules.new_schedule(self.optimizer, self.args, self._updates(policy_updates))

    def stretch(self, policy_updates: int) -> None:
        schedules.stretch(self.scheduler, self.args, self._updates(policy_updates))

    def _updates(self, policy_updates: int) -> int:
        epochs = self.args.num_iterations
        return math.ceil(policy_updates * (self.args.value_num_iterations or epochs) / epochs)

    def follow_evaluation(self, figures: dict[str, float]) -> None:
        if schedules.follows_metric(self.args.lr_scheduler_type):
            self.scheduler.step(figures[f"eval_{self.args.metric_for_best_model.removeprefix('eval_')}"])  # type: ignore[arg-type]

    def step(self, skips: bool, metrics: Metrics, run_step: int) -> None:
        """Clip and apply the gradients. A skipped update moves only the schedule."""
        if skips:
            self.module.zero_grad()
        weights = [weight for weight in self.module.parameters() if weight.grad is not None]
        for weight in weights if self.args.world_size > 1 and not self._is_sharded else ():
            weight.grad = reduce(weight.grad, "mean")
        if weights:
            norm = whole(nn.utils.clip_grad_norm_(weights, self.args.max_grad_norm or torch.inf))
            check_gradients(self.module, norm, "critic", run_step)
            metrics.note("value/grad_norm", norm)
        metrics.note("value/learning_rate", self.optimizer.param_groups[0]["lr"])
        self.optimizer.step()
        if not schedules.follows_metric(self.args.lr_scheduler_type):
            self.scheduler.step()
        self.module.zero_grad()

    def save(self, folder: Path) -> None:
        if self._is_sharded:
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            state = get_optimizer_state_dict(self.module, self.optimizer, options=options)
        else:
            state = self.optimizer.state_dict()
        if self.args.should_save:
            torch.save((state, self.scheduler.state_dict()), folder / _FILE)

    def load(self, folder: Path) -> None:
        state, scheduler = torch.load(folder / _FILE, map_location="cpu", weights_only=True, mmap=self._is_sharded)
        settings = schedules.settings_of(self.scheduler)
        if self._is_sharded:
            set_optimizer_state_dict(self.module, self.optimizer, state, options=StateDictOptions(full_state_dict=True))
        else:
            self.optimizer.load_state_dict(state)
        self.scheduler.load_state_dict(scheduler)
        schedules.restore_settings(self.scheduler, settings)
