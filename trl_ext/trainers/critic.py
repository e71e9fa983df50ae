"""A critic in training: its parameters, optimiser, schedule and files."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..fast.scoring import run_padded
from ..losses.lm import IGNORED
from ..models.base import ModelWithValueHead, new_head
from ..models.copying import twin
from ..models.loading import restore_weights
from ..models.preparation import disable_dropout, keep_updates_exact
from ..models.sharding import shard, whole, whole_state
from ..models.value_head import BACKBONE_FOLDER, ValueHead, read_head
from ..models.value_model import ValueModel
from ..overrides import replaced
from ..rl.batch import Batch, whole_rows
from . import schedules
from .opening import loading_options, open_companion

_OPTIMIZER_FILE = "critic_optimizer.pt"
_OWN_SETTINGS = (
    "learning_rate",
    "adam_beta1",
    "adam_beta2",
    "weight_decay",
    "max_grad_norm",
    "warmup_steps",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
)


class Critic:
    """Value parameters, kept outside the policy so that the policy stays a plain causal LM.

    Attributes:
        model: A separate critic, or `None` when `head` reads the policy's hidden states.
    """

    def __init__(self, trainer: Any, policy: Any, value_model: Any) -> None:
        head = None if value_model is not None else _head_of(policy, trainer.args)
        self._trainer, self._args = trainer, _critic_args(trainer.args)
        self.is_shared = trainer.args.critic == "shared"
        self.model = None if self.is_shared else _separate_model(trainer, value_model, head)
        self.head = self.model.v_head if self.model else head or new_head(trainer.model)
        self.module: nn.Module = self.model or self.head
        self._is_sharded = trainer.is_sharded and not self.is_shared
        if self.model and self._is_sharded:  # by FSDP2, whichever engine the policy has
            shard(self.model.backbone, trainer.accelerator.device, trainer.compute_dtype)
            shard(self.head, trainer.accelerator.device)
        else:
            trainer.share_weights(self.module.to(trainer.accelerator.device))
        self.module.train()
        self.optimizer: Any = None

    def start(self, policy_steps: int) -> None:
        """Get ready for a run of `policy_steps` updates, with the kind of optimiser that the policy has."""
        self._args = args = _critic_args(self._trainer.args)
        if self.model and args.activation_checkpointing:
            self.model.backbone.activation_checkpointing_enable()
        with replaced(self._trainer, args=args, optimizer=None):
            self.optimizer = self._trainer.create_optimizer(self.module)
        self.scheduler = schedules.new_schedule(self.optimizer, args, self._steps(policy_steps))

    def stretch(self, policy_steps: int) -> None:
        schedules.stretch(self.scheduler, self._args, self._steps(policy_steps))

    def _steps(self, policy_steps: int) -> int:
        epochs = self._args.num_iterations
        return -(-policy_steps * (self._args.value_num_iterations or epochs) // epochs)

    def note_evaluation(self, metrics: dict[str, float]) -> None:
        if schedules.follows_metric(self._args.lr_scheduler_type):
            self.scheduler.step(metrics[f"eval_{self._args.metric_for_best_model.removeprefix('eval_')}"])

    def read(self, hidden: Tensor, width: int) -> Tensor:
        """(B, width + 1) values from `hidden`: of the state before each of the last `width` tokens, and after them."""
        return self.head(hidden[:, -width - 1 :]).squeeze(-1)

    def values(self, batch: Batch) -> Tensor:
        """What `read` gives for the completions of `batch`. No gradient reaches the policy."""
        trainer, (input_ids, attention_mask) = self._trainer, whole_rows(batch)
        images = trainer._get_image_inputs(batch["images"], input_ids) if "images" in batch else {}
        with trainer.accelerator.autocast(), torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_shared):
            if self.model:
                hidden = run_padded(self.model.pretrained_model, input_ids, attention_mask, **images).last_hidden_state
            else:
                inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **images}
                hidden = trainer.model(**inputs, labels=torch.full_like(input_ids, IGNORED), fused_lm_head=True).hidden
        return self.read(hidden, batch["completion_ids"].size(1))

    def step(self, skip: bool) -> None:
        """Clip and apply the gradients. A skipped update moves only the schedule."""
        if skip:
            self.module.zero_grad()
        parameters = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        for parameter in parameters if self._trainer.accelerator.num_processes > 1 and not self._is_sharded else ():
            parameter.grad = self._trainer.accelerator.reduce(parameter.grad, "mean")
        if parameters:
            norm = whole(nn.utils.clip_grad_norm_(parameters, self._args.max_grad_norm or torch.inf))
            self._trainer.check_gradients(self.module, norm, "critic")
            self._trainer._record("value/grad_norm", norm)
        self._trainer._record("value/learning_rate", self.optimizer.param_groups[0]["lr"])
        self.optimizer.step()
        if not schedules.follows_metric(self._args.lr_scheduler_type):
            self.scheduler.step()
        self.module.zero_grad()

    def save_weights(self, folder: str | Path) -> None:
        """Every rank calls this, and the methods below."""
        head, state = self.head, None
        if self.model and self._is_sharded:
            head = ValueHead.from_weights(whole(head.summary.weight), whole(head.summary.bias))
            state = whole_state(self.model.pretrained_model, self._args.should_save)
        if self._args.should_save and self.model:
            ValueModel(self.model.pretrained_model, head).save_pretrained(folder, state_dict=state)
        elif self._args.should_save:
            head.save(folder, separate=False)

    def load_weights(self, folder: str | Path) -> None:
        saved = read_head(str(folder))
        assert saved is not None
        self.head.load_state_dict(saved.head.state_dict())
        if self.model:
            restore_weights(self.model.pretrained_model, Path(folder, BACKBONE_FOLDER))

    def save_optimizer(self, folder: Path) -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        is_whole = not self._is_sharded
        state = (
            self.optimizer.state_dict()
            if is_whole
            else get_optimizer_state_dict(self.module, self.optimizer, options=options)
        )
        if self._args.should_save:
            torch.save((state, self.scheduler.state_dict()), folder / _OPTIMIZER_FILE)

    def load_optimizer(self, folder: Path) -> None:
        state, scheduler = torch.load(
            folder / _OPTIMIZER_FILE, map_location="cpu", weights_only=True, mmap=self._is_sharded
        )
        settings = schedules.settings_of(self.scheduler)
        if self._is_sharded:
            set_optimizer_state_dict(self.module, self.optimizer, state, options=StateDictOptions(full_state_dict=True))
        else:
            self.optimizer.load_state_dict(state)
        self.scheduler.load_state_dict(scheduler)
        schedules.restore_settings(self.scheduler, settings)


def _critic_args(args: Any) -> Any:
    """The policy's arguments, with each `value_*` setting in the place of its namesake."""
    critic_args = copy.copy(args)
    if args.value_lr_scheduler_type not in (None, args.lr_scheduler_type):
        critic_args.lr_scheduler_kwargs = None
    for name in _OWN_SETTINGS:
        if (value := getattr(args, f"value_{name}")) is not None:
            setattr(critic_args, name, value)
    return critic_args


def _head_of(policy: Any, args: Any) -> ValueHead | None:
    """The value head that came with the `policy` as it was given, in memory or on disk."""
    if isinstance(policy, ModelWithValueHead):
        return policy.v_head if args.critic == "shared" else copy.deepcopy(policy.v_head)
    saved = read_head(str(policy), **loading_options(args)) if isinstance(policy, str | Path) else None
    return saved.head if saved and not saved.separate else None


def _separate_model(trainer: Any, value_model: Any, head: ValueHead | None) -> ValueModel:
    if value_model is None or value_model is trainer.model:
        model = ValueModel(twin(trainer.model, share_frozen=not trainer.is_sharded), head)
    else:
        model = open_companion(value_model, trainer, "value_model", ValueModel.from_pretrained)
        if isinstance(model, ModelWithValueHead) and not isinstance(model, ValueModel):
            model = ValueModel(twin(model.pretrained_model, not trainer.is_sharded), copy.deepcopy(model.v_head))
        elif not isinstance(model, ValueModel):
            # The same object may also be the reward model, which must not learn.
            model = ValueModel(twin(model, not trainer.is_sharded))
    config = model.config
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise ValueError(
            f"`value_model` is a {config.model_type} encoder, which sees later tokens. A critic must be causal."
        )
    keep_updates_exact(model)
    if trainer.args.disable_dropout:
        disable_dropout(model)
    return model
