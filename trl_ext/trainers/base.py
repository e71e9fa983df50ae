"""What all our trainers share: the model's set-up, and the public ways to run, save and push."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from huggingface_hub import CommitInfo
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from tqdm import tqdm
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from .. import hub
from ..data.template import tokenizer_of
from ..fast.gradients import adding_gradients_in_place
from ..fast.preparation import prepare_layers
from ..files import files_in
from ..models.backbone import Model
from ..models.engine import Engine
from ..models.preparation import keep_updates_exact
from ..rl.custom import as_list
from ..run_folder import RunFolder
from .bridge import Bridge
from .checkpoints import Checkpoints, SavedPolicy
from .companions import Companions
from .interrupts import Interrupts
from .model_card import with_settings
from .outputs import Outputs
from .recorder import Recorder


class Foundation(Trainer):
    """Sits between a TRL trainer and `transformers.Trainer`, where the model has been loaded and wrapped."""

    def __init__(self, model: Model, *rest: object, **kwargs: Any) -> None:
        args = kwargs["args"]
        args.hide_secrets()
        if args.deepspeed_plugin is None:  # DeepSpeed keeps float32 weights of its own
            keep_updates_exact(model)
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(model, *rest, **kwargs)
        # `Trainer` overwrites this, and it would be saved so. Our forward passes each say what they need.
        if use_cache is not None:
            model.config.use_cache = use_cache
        self.is_optimizer_given, self.is_schedule_given = self.optimizer is not None, self.lr_scheduler is not None

        splits_rows = self.get_cp_size() * self.get_sp_size() * self.get_tp_size() > 1
        self.engine = engine = Engine(self.accelerator, splits_rows)
        engine.share_weights(model)  # before any copy is made of it
        if self.accelerator.is_fsdp2 and (policy := self.accelerator.state.fsdp_plugin.mixed_precision_policy):
            # accelerate would round the log-probs that the model returns, and the sums of gradients, to bf16.
            policy = dataclasses.replace(policy, output_dtype=None, reduce_dtype=torch.float32)
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
        if not engine.is_known and isinstance(model.get_output_embeddings(), BaseTunerLayer):
            engine.check("An adapter on the output layer", model)  # only TRL's scoring serves the other engines
        prepare_layers(model, args.use_cpu, engine.is_sharded)

        tokenizer = tokenizer_of(self.processing_class)
        self.companions = Companions(model, tokenizer, args, engine)
        self.outputs = Outputs(args, engine.is_sharded)
        self.checkpoints = Checkpoints(args, SavedPolicy(model, self.method, engine))
        self.interrupts = Interrupts(self.checkpoints.parts, engine.device, self.save_last_step)
        self.recorder = Recorder(tokenizer, claim_folder=lambda: self.outputs.folder.claim())
        self.add_callback(self.recorder)
        self.add_callback(self.interrupts)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with adding_gradients_in_place():
            return super().training_step(*args, **kwargs)


class BaseTrainer(Bridge):
    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *args: object, **kwargs: object
    ) -> TrainOutput:
        if self.args.max_steps == 0 or (self.args.max_steps < 0 and self.args.num_train_epochs <= 0):
            raise ValueError("With `max_steps` or `num_train_epochs` at 0, there is nothing to train.")
        with self.new_run(resume_from_checkpoint) as checkpoint, self.interrupts.saving():
            return super().train(checkpoint, *args, **kwargs)

    @contextmanager
    def new_run(self, resume_from_checkpoint: str | Path | bool | None) -> Iterator[str | None]:
        """Check and hold the output folder. Gives the checkpoint to resume from."""
        checkpoint = self.checkpoints.find(resume_from_checkpoint, reads_data=self.train_dataset is not None)
        folder, self.checkpoints.last_step = RunFolder(self.args.output_dir), None
        with folder.locked() if self.args.should_save else nullcontext():
            self.outputs.begin(folder, checkpoint, [x for model in self.checkpoints.models for x in model.modules()])
            if checkpoint and not self.is_optimizer_given:
                self.optimizer: Any = None  # one from an earlier call has that time's settings
            yield None if checkpoint is None else str(checkpoint)

    def save_last_step(self) -> None:
        self.model.zero_grad()
        if self.checkpoints.last_step != self.state.global_step:
            self.save_checkpoint()
            self.callback_handler.on_save(self.args, self.state, self.control)
        self.outputs.wait_for_push()
        if self.accelerator.is_main_process:
            tqdm.write(f"Saved step {self.state.global_step}. `resume_from_checkpoint` goes on from it.")

    def save_state(self) -> None:
        self.outputs.prepare_for_results(self.state.global_step)
        super().save_state()

    def save_metrics(self, *args: object, **kwargs: object) -> None:
        self.outputs.prepare_for_results(self.state.global_step)
        super().save_metrics(*args, **kwargs)

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        if self.is_world_process_zero():
            self.outputs.folder.write_card(self._card(*args, **kwargs))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: object,
    ) -> CommitInfo | Future | None:
        """Save the model, and upload it with its card. `card` goes to `create_model_card`."""
        if not self._save_for_push():
            return None
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        message = commit_message or "End of training"
        return self.outputs.upload(self.hub_model_id, self._hub_card(**card), {}, message, blocking, token, revision)

    def push_checkpoint(self, checkpoint: Path) -> None:
        args = self.args
        (is_busy,) = broadcast_object_list([self.outputs.is_pushing and not args.hub_always_push])
        if is_busy or args.hub_strategy == "end" or not self._save_for_push():
            return
        prefix = {"checkpoint": "last-checkpoint/", "all_checkpoints": f"{checkpoint.name}/"}.get(args.hub_strategy)
        extra = hub.publishable(checkpoint, files_in(checkpoint), prefix) if prefix else {}
        waits = bool(prefix and args.save_total_limit)  # or rotation may delete a checkpoint while it is on its way
        message = f"Training in progress, step {self.state.global_step}"
        self.outputs.upload(self.hub_model_id, self._hub_card(), extra, message, waits, None, None)

    def _save_for_push(self) -> bool:
        """Save first, so that a failed push loses nothing. Returns whether this process is the one to upload."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_without_push()
        return self.is_world_process_zero()

    def _hub_card(self, tags: object = None, **card: object) -> str:
        tags = [*as_list(tags), *as_list(getattr(self.model, "model_tags", None))]
        return self._card(**{"model_name": self.hub_model_id.split("/")[-1]} | card, tags=tags)

    def _card(self, *args: object, **kwargs: object) -> str:
        has_critic = getattr(self.args, "critic", "none") != "none"
        return with_settings(self.trl_card(*args, **kwargs), self.args, self.state.global_step, has_critic)
