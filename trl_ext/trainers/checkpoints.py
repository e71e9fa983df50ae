"""Checkpoints that are either whole or absent, and resuming from them."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, rotate_checkpoints

from ..models.loading import restore_weights
from ..overrides import replaced
from ..run_folder import RunFolder
from . import schedules
from .interrupts import Interruptible
from .manifest import Manifest, settings_to_compare
from .outputs import Outputs


class WholeCheckpoints(Interruptible, Outputs):
    """Writes a checkpoint aside and renames it into place, with a manifest by which a resume checks it.

    Subclasses add to a checkpoint through `_identity`, `_save_state` and `_load_state`.
    """

    _resumed: Manifest

    def _identity(self) -> dict[str, Any]:
        """What a run must have in common with a checkpoint to resume from it."""
        trained = (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        return {
            "trainer": self._name,
            "engine": "FSDP" if self.is_fsdp_enabled else "DeepSpeed" if self.is_deepspeed_enabled else "plain",
            "architecture": self.model.config.model_type,
            "trained parameters": sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trained),
            "base model": self.base_fingerprint,
        }

    def _save_state(self, folder: Path) -> dict[str, Any]:
        """Write files into `folder`, and return plain values for the manifest. Every rank calls this."""
        return {}

    def _load_state(self, folder: Path, state: dict[str, Any]) -> None:
        """Take back what `_save_state` wrote and returned."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, staging, name = self.folder.path, self.folder.staging, _name(self.state.global_step)
        if self.args.should_save:
            self.folder.prepare_to_save(self.state.global_step)
        self.accelerator.wait_for_everyone()
        (staging / name).mkdir(parents=True, exist_ok=True)
        try:
            with replaced(self, _get_output_dir=lambda trial: str(staging)), replaced(self.args, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            state = {} if self.args.save_only_model else self._save_state(staging / name)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)  # or it would keep a full disk full
            raise
        if self.state.best_model_checkpoint == str(staging / name):
            self.state.best_model_checkpoint = str(run / name)
        self.accelerator.wait_for_everyone()

        if self.args.should_save:
            self.state.save_to_json(str(staging / name / TRAINER_STATE_NAME))
            self._write_manifest(staging / name, state)
            if (run / name).exists():
                (run / name).rename(staging / "replaced")
            (staging / name).rename(run / name)
            shutil.rmtree(staging)
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)
        self.accelerator.wait_for_everyone()
        self._last_saved_step = self.state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))

    def _write_manifest(self, folder: Path, state: dict[str, Any]) -> None:
        Manifest(self._identity(), state, settings_to_compare(self.args, self.args.world_size)).write(folder)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.args.max_steps == 0 or (self.args.max_steps < 0 and self.args.num_train_epochs <= 0):
            raise ValueError("With `max_steps` or `num_train_epochs` at 0, there is nothing to train.")
        checkpoint, folder = self._checked(resume_from_checkpoint), RunFolder(self.args.output_dir)
        with folder.locked() if self.args.should_save else nullcontext():
            self.folder = folder
            if self.args.should_save and checkpoint and folder.is_at(checkpoint.resolve().parent):
                folder.take_over(TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).global_step)
            if self.args.should_save:
                self._check_folder()
            if checkpoint and not self.is_optimizer_given:
                self.optimizer: Any = None  # one from an earlier call has the settings of that time
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def _checked(self, checkpoint: Any) -> Path | None:
        """The folder that `resume_from_checkpoint` means, once it is known to fit this run."""
        if not checkpoint:
            return None
        if str(checkpoint).lower() in ("true", "last"):
            checkpoint = Path(self.args.output_dir).is_dir() and get_last_checkpoint(self.args.output_dir)
            if not checkpoint:
                raise ValueError(f"{self.args.output_dir} has no checkpoint to resume from.")
        self._resumed = manifest = Manifest.read(folder := Path(checkpoint))
        manifest.check_identity(folder, self._identity())
        manifest.check_files(folder)
        manifest.check_settings(folder, self.args, reads_data=self.train_dataset is not None)
        return folder

    def _run_epoch(self, **loop: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # or a finished run would take one more step when resumed
            super()._run_epoch(**loop)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._restore_policy(resume_from_checkpoint)

    def _restore_policy(self, checkpoint: str) -> None:
        restore_weights(self.model, checkpoint)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(*args, **kwargs)
        self._optimizer_settings = schedules.settings_of(scheduler)  # before any engine loads a checkpoint's
        return scheduler

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        schedules.restore_settings(self.lr_scheduler, self._optimizer_settings)
        self.state.compute_steps(self.args, self.state.max_steps)
        # The run may have moved since it noted its best checkpoint, and another may have that path now.
        best = Path(checkpoint).with_name(_name(self.state.best_global_step))
        self.state.best_model_checkpoint = str(best) if best.is_dir() else None
        if self._resumed.state:
            self._load_state(Path(checkpoint), self._resumed.state)

    def _load_best_model(self) -> None:
        if self.is_sharded:
            super()._load_best_model()
        else:
            self._restore_policy(self.state.best_model_checkpoint)


def _name(step: int | None) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{step}"
