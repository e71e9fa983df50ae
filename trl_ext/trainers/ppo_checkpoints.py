"""Starting, saving and resuming what PPO adds to a run."""

import shutil
from pathlib import Path
from typing import Any

from ..models.value_head import CRITIC_FOLDER
from .critic import Critic
from .online import OnlineTrainer


class PPOCheckpoints(OnlineTrainer):
    """Puts the critic beside every saved policy, and its optimiser and PPO's own state into checkpoints."""

    critic: Critic | None
    _stopped_early = False  # whether `max_approx_kl` has ended the current rollout

    @property
    def _is_warming_up(self) -> bool:
        """Whether only the critic learns from the current rollout."""
        return self.rollouts_made <= self.args.critic_warmup_steps

    def _prepare_for_training(self, max_steps: int, *rest: Any) -> Any:
        """Stretch each schedule over the updates that its model makes."""
        args = self.args
        if self.critic:
            self.critic.start(-(-max_steps * (args.value_num_iterations or self.num_iterations) // self.num_iterations))
        per_rollout = args.steps_per_generation // args.gradient_accumulation_steps * self.num_iterations
        return super()._prepare_for_training(max(max_steps - args.critic_warmup_steps * per_rollout, 1), *rest)

    def _hold_schedule(self) -> None:
        """Make the policy's schedule pass over its next step."""
        self.lr_scheduler.step = lambda: delattr(self.lr_scheduler, "step")

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"critic": self.args.critic}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.critic:
            self.critic.save_weights(output_dir or self.args.output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """transformers pushes the checkpoint's policy out of the output folder. Put its critic there too."""
        is_busy = self.push_in_progress and not self.push_in_progress.is_done() and not self.args.hub_always_push
        if self.critic and self.is_world_process_zero() and self.args.hub_strategy != "end" and not is_busy:
            beside = Path(self.args.output_dir, CRITIC_FOLDER)
            shutil.copytree(Path(checkpoint_folder, CRITIC_FOLDER), beside, dirs_exist_ok=True)
        if not is_busy:
            super()._push_from_checkpoint(checkpoint_folder)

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
