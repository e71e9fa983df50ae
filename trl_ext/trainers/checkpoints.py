"""Checkpoints that are either whole or absent, and resuming from them."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash
from accelerate import PartialState
from torch import nn
from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, rotate_checkpoints

from ..models.backbone import Model
from ..models.engine import Engine
from ..models.loading import restore_weights
from ..ranks import refusing_together
from ..run_folder import RunFolder
from ..stateful import Plain, SavedModel, Stateful
from .manifest import Manifest, settings_to_compare


class SavedPolicy(SavedModel):
    """The model in training, which `Trainer` saves."""

    def __init__(self, model: Model, method: str, engine: Engine) -> None:
        self.model, self.method, self.engine = model, method, engine
        # A checkpoint does not hold a frozen base. The signs of its embeddings survive loading in another precision.
        table = model.get_input_embeddings().weight
        is_unknown = engine.is_sharded or table.requires_grad or table.is_meta or table.dim() < 2
        self._base = None if is_unknown else xxhash.xxh3_64_hexdigest(table[:64].signbit().cpu().numpy().tobytes())

    def identity(self) -> Plain:
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        return {
            "trainer": self.method,
            "engine": "FSDP" if self.engine.is_fsdp else "DeepSpeed" if self.engine.is_deepspeed else "plain",
            "architecture": self.model.config.model_type,
            "trained parameters": sum(getattr(weight, "ds_numel", weight.numel()) for weight in trained),
            "base model": self._base,
        }

    def modules(self) -> Sequence[nn.Module]:
        return [self.model]

    def load_weights(self, folder: Path) -> None:
        restore_weights(self.model, str(folder))


class Checkpoints:
    """Writes a checkpoint aside and renames it into place, with a manifest by which a resume checks it.

    Attributes:
        parts, other_models: What a checkpoint holds beside the `policy` and `Trainer`'s own files.
        last_step: That of the last checkpoint of the present run.
    """

    def __init__(self, args: TrainingArguments, policy: SavedModel) -> None:
        self.args, self.policy = args, policy
        self.parts: list[Stateful] = []
        self.other_models: list[SavedModel] = []
        self.last_step: int | None = None

    @property
    def models(self) -> list[SavedModel]:
        return [self.policy, *self.other_models]

    def write(self, folder: RunFolder, state: TrainerState, write_own: Callable[[Path], None]) -> Path:
        """`write_own(parent)` writes `Trainer`'s checkpoint of this step into a folder."""
        args, wait = self.args, PartialState().wait_for_everyone
        staged, final = folder.staging / _name(state.global_step), folder.path / _name(state.global_step)
        parts = [] if args.save_only_model else self.parts
        if args.should_save:
            folder.prepare_to_save(state.global_step)
        wait()
        staged.mkdir(parents=True, exist_ok=True)
        try:
            write_own(folder.staging)
            for part in parts:
                part.save(staged)
        except BaseException:
            shutil.rmtree(folder.staging, ignore_errors=True)  # or it would keep a full disk full
            raise
        if state.best_model_checkpoint == str(staged):
            state.best_model_checkpoint = str(final)
        wait()

        if args.should_save:
            state.save_to_json(str(staged / TRAINER_STATE_NAME))
            values = {name: value for part in parts for name, value in part.state().items()}
            Manifest(self._identity(), values, settings_to_compare(args, args.world_size)).write(staged)
            if final.exists():
                final.rename(folder.staging / "replaced")
            staged.rename(final)
            shutil.rmtree(folder.staging)
            rotate_checkpoints(str(folder.path), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)
        wait()
        self.last_step = state.global_step
        return final

    def find(self, checkpoint: str | Path | bool | None, reads_data: bool) -> Path | None:
        """The folder that `resume_from_checkpoint` means, once it is known to fit this run."""
        if not checkpoint:
            return None
        if str(checkpoint).lower() in ("true", "last"):
            checkpoint = Path(self.args.output_dir).is_dir() and get_last_checkpoint(self.args.output_dir)
            if not checkpoint:
                raise ValueError(f"{self.args.output_dir} has no checkpoint to resume from.")
        manifest = Manifest.read(folder := Path(str(checkpoint)))
        manifest.check_identity(folder, self._identity())
        with refusing_together("The check of the checkpoint"):
            if self.args.should_save:  # one reader for each disk
                manifest.check_files(folder)
        manifest.check_settings(folder, self.args, reads_data)
        return folder

    def restore(self, folder: Path, state: TrainerState) -> None:
        """All but the policy and `Trainer`'s own files."""
        state.compute_steps(self.args, state.max_steps)
        # The run may have moved since it noted its best checkpoint, and another may have that path now.
        best = folder.with_name(_name(state.best_global_step))
        state.best_model_checkpoint = str(best) if best.is_dir() else None
        for model in self.other_models:
            model.load_weights(folder)
        manifest = Manifest.read(folder)
        for part in self.parts if manifest.state else ():
            part.load(folder)
            part.restore(manifest.settings | manifest.state)

    def _identity(self) -> Plain:
        return {name: value for model in self.models for name, value in model.identity().items()}


def _name(step: int | None) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{step}"
