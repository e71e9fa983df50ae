"""Starting, saving and resuming what PPO adds to a run."""

import warnings
from pathlib import Path
from typing import Any

from . import schedules
from .critic import Critic
from .online import OnlineTrainer


class PPOCheckpoints(OnlineTrainer):
    """Puts the critic beside every saved policy, and its optimiser and PPO's own state into checkpoints."""

    critic: Critic | None
    _stopped_early = False  # whether `max_approx_kl` has ended the current rollout
    _changed_by_a_step = (*OnlineTrainer._changed_by_a_step, "_stopped_early")

    @property
    def _is_warming_up(self) -> bool:
        """Whether only the critic learns from the current rollout."""
        return self.rollouts_made <= self.args.critic_warmup_steps

    def _prepare_for_training(self, max_steps: int, *rest: Any) -> Any:
        """Stretch each schedule over the updates that its model makes."""
        args = self.args
        per_rollout = args.steps_per_generation // args.gradient_accumulation_steps * self.num_iterations
        # An open loop learns only from each call how many updates a rollout makes.
        warm_up = 0 if self._is_opening else args.critic_warmup_steps * per_rollout
        if not self._is_opening:
            self._check_guard(per_rollout)
        self._check_warm_up(warm_up, max_steps)
        if self.critic:
            self.critic.start(max_steps)
        return super()._prepare_for_training(max(max_steps - warm_up, 1), *rest)

    def _check_warm_up(self, updates: int, available: int) -> None:
        outcome = f"`critic_warmup_steps` takes {updates} updates of the run's {available}, so the policy never trains."
        if updates > available:
            raise ValueError(f"{outcome} Lower it, or train for longer.")
        if updates == available:  # a way to fit a critic alone
            warnings.warn(outcome, stacklevel=1)

    def _check_guard(self, updates: int) -> None:
        if self.args.max_approx_kl and updates == 1 and not (self.args.ray_producers and self.args.max_staleness):
            raise ValueError(
                "`max_approx_kl` ends a rollout's later updates, and there is only one for each rollout. Raise "
                "`num_iterations` or the size of a rollout, or leave it out."
            )

    def _plan_step(self, updates: int) -> None:
        if self.state.global_step == 0:
            self._check_guard(updates)
            self._check_warm_up(self.args.critic_warmup_steps * updates, self._steps_left)
        super()._plan_step(updates)
        if self.critic:
            self.critic.stretch(self.state.max_steps)

    def _hold_schedule(self) -> None:
        """Make the policy's schedule pass over its next step."""
        if not schedules.follows_metric(self.args.lr_scheduler_type):
            self.lr_scheduler.step = lambda: delattr(self.lr_scheduler, "step")

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler or self._is_warming_up)
        if self.critic and not skip_scheduler:
            self.critic.note_evaluation(metrics)
        return metrics

    def _saved_models(self) -> list[Any]:
        separate = self.critic and self.critic.model
        return super()._saved_models() + ([separate.pretrained_model] if separate else [])

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"critic": self.args.critic}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.critic:
            self.critic.save_weights(output_dir or self.args.output_dir)

    def _save_state(self, folder: Path) -> dict[str, Any]:
        if self.critic:
            self.critic.save_optimizer(folder)
        return super()._save_state(folder) | {"beta": self.beta, "stopped_early": self._stopped_early}

    def _load_state(self, folder: Path, state: dict[str, Any]) -> None:
        super()._load_state(folder, state)
        if self.critic:
            self.critic.load_optimizer(folder)
        if self.args.kl_target:
            self.beta = state["beta"]
        self._stopped_early = state["stopped_early"]

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if self.critic:  # here, since this is called under every engine
            self.critic.load_weights(checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self.critic:
            self.critic.load_weights(self.state.best_model_checkpoint)
