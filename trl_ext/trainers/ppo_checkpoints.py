"""Saving and resuming what PPO adds to a run."""

from pathlib import Path
from typing import Any

from .critic import Critic
from .online import OnlineTrainer


class PPOCheckpoints(OnlineTrainer):
    """Puts the critic beside every saved policy, and its optimiser and PPO's own state into checkpoints."""

    critic: Critic | None
    _stopped_early = False  # whether `max_approx_kl` has ended the current rollout

    def _prepare_for_training(self, max_steps: int, *args: Any) -> Any:
        if self.critic:
            self.critic.start(max_steps)
        return super()._prepare_for_training(max_steps, *args)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"critic": self.args.critic}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.critic and self.args.should_save:
            self.critic.save_weights(output_dir or self.args.output_dir)

    def _save_state(self, folder: Path) -> dict[str, Any]:
        if self.critic and self.args.should_save:
            self.critic.save_optimizer(folder)
        return super()._save_state(folder) | {"beta": self.beta, "stopped_early": self._stopped_early}

    def _load_state(self, folder: Path, state: dict[str, Any]) -> None:
        super()._load_state(folder, state)
        if self.critic:
            self.critic.load_optimizer(folder)
        if self.args.kl_target:
            self.beta = state["beta"]
        self._stopped_early = state["stopped_early"]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.critic:
            self.critic.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self.critic:
            self.critic.load_weights(self.state.best_model_checkpoint)
