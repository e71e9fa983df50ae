"""Checkpoints that are either whole or absent."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import xxhash
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, rotate_checkpoints

from ..models.loading import restore_weights
from ..overrides import replaced
from .interrupts import Interruptible
from .model_card import SettingsInCard

FORMAT_VERSION = 1
MANIFEST = "trl_ext_checkpoint.json"
# Hub pushes leave out names that begin with an underscore.
_STAGING = "_saving"
_EDITABLE = (".json", ".md", ".jinja", ".txt")


class WholeCheckpoints(Interruptible, SettingsInCard):
    """Writes a checkpoint aside and renames it into place, with a manifest by which a resume checks it.

    Subclasses add to a checkpoint through `_identity`, `_save_state` and `_load_state`.
    """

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
        run = Path(self._get_output_dir(trial))
        staging, name = run / _STAGING, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.push_to_hub and output_dir is None and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)  # which saves
        else:
            super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        # transformers creates the repository before it saves, and that may fail.
        self.save_model(_internal_call=True)
        with replaced(self, save_model=lambda **_: None):
            return super().push_to_hub(*args, **kwargs)

    def _write_manifest(self, folder: Path, state: dict[str, Any]) -> None:
        sizes = {
            path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
        manifest = {"format_version": FORMAT_VERSION, "identity": self._identity(), "state": state, "files": sizes}
        manifest["checksums"] = {name: _checksum(folder / name) for name in sizes if not name.endswith(_EDITABLE)}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))

    def _check_manifest(self, checkpoint: str) -> None:
        try:
            manifest = json.loads(Path(checkpoint, MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{checkpoint} is not a trl-ext checkpoint: cannot read its {MANIFEST}.") from error
        if manifest["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{checkpoint} has format version {manifest['format_version']}. Upgrade trl-ext to read it."
            )
        for name, ours in self._identity().items():
            if (theirs := manifest["identity"].get(name, ours)) != ours:
                raise ValueError(f"{checkpoint} is from another run: its {name} is {theirs!r}, and ours is {ours!r}.")
        for name, size in manifest["files"].items():
            path = Path(checkpoint, name)
            if not path.is_file() or path.stat().st_size != size:
                raise ValueError(
                    f"{checkpoint} is damaged: {name} is missing or cut short. Resume from an earlier one."
                )
        for name, checksum in manifest.get("checksums", {}).items():
            if _checksum(Path(checkpoint, name)) != checksum:
                raise ValueError(f"{checkpoint} is damaged: {name} has changed. Resume from an earlier one.")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = Path(self.args.output_dir).is_dir() and get_last_checkpoint(self.args.output_dir)
            if not checkpoint:
                raise ValueError(f"{self.args.output_dir} has no checkpoint to resume from.")
        if checkpoint:
            self._check_manifest(checkpoint)
        return super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._restore_policy(resume_from_checkpoint)

    def _restore_policy(self, checkpoint: str) -> None:
        restore_weights(self.model, checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        state = json.loads(Path(checkpoint, MANIFEST).read_bytes())["state"]
        super()._load_optimizer_and_scheduler(checkpoint)
        if state:
            self._load_state(Path(checkpoint), state)

    def _load_best_model(self) -> None:
        if self.is_sharded:
            super()._load_best_model()
        else:
            self._restore_policy(self.state.best_model_checkpoint)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
