"""Saving the model and pushing it, through a `RunFolder`."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from peft import PeftModel
from transformers import Trainer
from transformers.utils import PushInProgress

from .. import hub
from ..files import files_in
from ..overrides import replaced
from ..run_folder import CARD, RunFolder
from .model_card import with_settings
from .signals import held_signals


class Outputs(Trainer):
    """Writes a model aside before putting it in place, and uploads only what it wrote."""

    folder: RunFolder

    def _saved_models(self) -> list[Any]:
        return [self.model]

    def _check_folder(self) -> None:
        """There must be room for the final model, and for a checkpoint if the run makes any."""
        whole = trained = 0
        for model in self._saved_models():
            for weight in model.parameters():
                size = getattr(weight, "ds_numel", weight.numel()) * weight.itemsize
                trained += size * weight.requires_grad
                whole += size * (weight.requires_grad or not isinstance(model, PeftModel))
        checkpoint = whole + 2 * trained * (not self.args.save_only_model)
        base = self.model.active_peft_config.base_model_name_or_path if isinstance(self.model, PeftModel) else None
        self.folder.check_usable(base, whole + checkpoint * (self.args.save_strategy != "no"))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir:  # into a checkpoint, which is written aside as a whole
            super().save_model(output_dir, _internal_call=True)
            return
        is_home = self.folder.is_at(output_dir or self.args.output_dir)
        pushes = self.args.push_to_hub and not _internal_call
        if not (pushes and is_home):
            self._save_into(self.folder if is_home else RunFolder(output_dir or self.args.output_dir, self.folder.run))
        if pushes:
            self.push_to_hub(commit_message="Model save")  # which saves

    def _save_into(self, folder: RunFolder) -> None:
        self._finish_current_push()  # it reads the files that are about to be replaced
        with held_signals():
            if self.args.should_save:
                folder.prepare_to_save(self.state.global_step)
            try:
                self._wait_for_shards()
                super().save_model(str(folder.staging), _internal_call=True)
                self._wait_for_shards()
                if self.args.should_save:
                    folder.install_model(self.state.global_step)
            finally:
                if self.args.should_save:
                    shutil.rmtree(folder.staging, ignore_errors=True)  # or it would keep a full disk full

    def _wait_for_shards(self) -> None:
        if self.is_sharded:
            self.accelerator.wait_for_everyone()

    def save_state(self) -> None:
        self._prepare_results()
        super().save_state()

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        self._prepare_results()
        super().save_metrics(*args, **kwargs)

    def _prepare_results(self) -> None:
        # A trainer that has only evaluated is no new run, and may be describing the model that is there.
        if self.args.should_save and self.state.global_step:
            self.folder.prepare_to_save(self.state.global_step)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            self.folder.write_card(self._card(*args, **kwargs))

    def _card(self, *args: Any, **kwargs: Any) -> str:
        """TRL writes its card straight into `output_dir`, and names in it any base that is no folder at present."""
        base = self.model.config.name_or_path
        with (
            tempfile.TemporaryDirectory() as scratch,
            replaced(self.args, output_dir=scratch),
            replaced(self.model.config, _name_or_path="" if Path(base).is_absolute() else base),
        ):
            super().create_model_card(*args, **kwargs)
            card = Path(scratch, CARD).read_text(encoding="utf-8")
        return with_settings(card, self.args, self.state.global_step, has_critic=bool(getattr(self, "critic", None)))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and upload it with its card. `card` goes to `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)  # first, so that a failed push loses nothing
        if not self.is_world_process_zero():
            return None
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        return self._upload({}, commit_message or "End of training", blocking, token, revision, **card)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, checkpoint = self.args, Path(checkpoint_folder)
        pushing = getattr(self, "push_in_progress", None)
        (is_busy,) = broadcast_object_list([bool(pushing and not pushing.is_done() and not args.hub_always_push)])
        if is_busy or args.hub_strategy == "end":
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        self.save_model(_internal_call=True)
        if self.is_world_process_zero():
            prefix = {"checkpoint": "last-checkpoint/", "all_checkpoints": f"{checkpoint.name}/"}.get(args.hub_strategy)
            extra = hub.publishable(checkpoint, files_in(checkpoint), prefix) if prefix else {}
            # Rotation may delete a checkpoint while it is on its way.
            waits = bool(prefix and args.save_total_limit)
            self._upload(extra, f"Training in progress, step {self.state.global_step}", waits)

    def _upload(
        self,
        extra: hub.Upload,
        message: str,
        blocking: bool,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        tags = card.get("tags") or []
        card["tags"] = [*([tags] if isinstance(tags, str) else tags), *(getattr(self.model, "model_tags", None) or [])]
        text = self._card(**{"model_name": self.hub_model_id.split("/")[-1]} | card)
        self.folder.write_card(text)
        files = hub.publishable(self.folder.path, self.folder.model_files) | {CARD: text.encode()} | extra
        token, revision = token or self.args.hub_token, revision or self.args.hub_revision
        done = hub.upload(self.hub_model_id, files, token, revision, commit_message=message, run_as_future=not blocking)
        if not blocking:
            self.push_in_progress = PushInProgress([done])
        return done
