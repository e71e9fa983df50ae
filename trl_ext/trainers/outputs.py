"""Saving a model into a `RunFolder`, and uploading it."""

import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

from accelerate import PartialState
from huggingface_hub import CommitInfo
from peft import PeftModel
from torch import nn
from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import PushInProgress

from .. import hub
from ..run_folder import CARD, RunFolder
from .signals import held_signals


class Outputs:
    """Writes a model aside before putting it in place, and uploads only what it wrote."""

    def __init__(self, args: TrainingArguments, is_sharded: bool) -> None:
        self.args, self._is_sharded = args, is_sharded
        self.folder = RunFolder(args.output_dir)
        self._push = PushInProgress()

    def is_home(self, output_dir: str | None) -> bool:
        return self.folder.is_at(output_dir or self.args.output_dir)

    def begin(self, folder: RunFolder, checkpoint: Path | None, models: list[nn.Module]) -> None:
        """Start a run in `folder`. It needs room for the final `models`, and for a checkpoint if it makes any."""
        self.folder, policy = folder, next(iter(models), None)
        if not self.args.should_save:
            return
        if checkpoint and folder.is_at(checkpoint.resolve().parent):
            folder.take_over(TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).global_step)
        whole, trained = _saved_bytes(models)
        checkpoint_bytes = whole + 2 * trained * (not self.args.save_only_model)
        base = policy.active_peft_config.base_model_name_or_path if isinstance(policy, PeftModel) else None
        folder.check_usable(base, whole + checkpoint_bytes * (self.args.save_strategy != "no"))

    def save(self, write: Callable[[str], None], step: int, output_dir: str | None = None) -> None:
        """`write(folder)` writes the model."""
        folder = (
            self.folder if self.is_home(output_dir) else RunFolder(output_dir or self.args.output_dir, self.folder.run)
        )
        self.wait_for_push()  # it reads the files that are about to be replaced
        with held_signals():
            if self.args.should_save:
                folder.prepare_to_save(step)
            try:
                self._wait_for_shards()
                write(str(folder.staging))
                self._wait_for_shards()
                if self.args.should_save:
                    folder.install_model(step)
            finally:
                if self.args.should_save:
                    shutil.rmtree(folder.staging, ignore_errors=True)  # or it would keep a full disk full

    def prepare_for_results(self, step: int) -> None:
        # A trainer that has only evaluated is no new run, and may be describing the model that is there.
        if self.args.should_save and step:
            self.folder.prepare_to_save(step)

    def upload(
        self,
        repo: str,
        card: str,
        extra: hub.Upload,
        message: str,
        blocking: bool,
        token: str | None,
        revision: str | None,
    ) -> CommitInfo | Future:
        self.folder.write_card(card)
        files = hub.publishable(self.folder.path, self.folder.model_files) | {CARD: card.encode()} | extra
        token, revision = token or self.args.hub_token, revision or self.args.hub_revision
        done = hub.upload(repo, files, token, revision, commit_message=message, run_as_future=not blocking)
        if not blocking:
            self._push = PushInProgress([done])
        return done

    @property
    def is_pushing(self) -> bool:
        return not self._push.is_done()

    def wait_for_push(self) -> None:
        self._push.wait_until_done()

    def _wait_for_shards(self) -> None:
        if self._is_sharded:
            PartialState().wait_for_everyone()


def _saved_bytes(models: Iterable[nn.Module]) -> tuple[int, int]:
    """Those of the weights that are saved, and of the ones among them that are trained."""
    whole = trained = 0
    for model in models:
        for weight in model.parameters():
            size = getattr(weight, "ds_numel", weight.numel()) * weight.itemsize
            trained += size * weight.requires_grad
            whole += size * (weight.requires_grad or not isinstance(model, PeftModel))
    return whole, trained
