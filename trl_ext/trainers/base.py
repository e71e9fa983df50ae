"""What all our trainers do to the model they are given."""

import dataclasses
import math
from typing import Any

import torch
import xxhash
from accelerate.utils import broadcast
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import Trainer

from ..fast.gradients import adding_gradients_in_place
from ..fast.llama_layer import fuse_llama_layers
from ..fast.preparation import speed_up
from ..fast.scoring import is_fast
from ..models.preparation import keep_updates_exact
from ..models.sharding import plain_weights, whole_state
from ..run_folder import RunFolder
from .interrupts import on_every_rank
from .recorder import Recorder


class BaseTrainer(Trainer):
    """Sits between a TRL trainer and `transformers.Trainer`, where the model has been loaded and wrapped."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        kwargs["args"].hide_secrets()
        if kwargs["args"].deepspeed_plugin is None:  # DeepSpeed keeps float32 weights of its own
            keep_updates_exact(model)
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(model, *args, **kwargs)
        self.folder = RunFolder(self.args.output_dir)
        self.is_optimizer_given, self.is_schedule_given = self.optimizer is not None, self.lr_scheduler is not None
        self.share_weights(model)  # before any copy is made of it
        self.base_fingerprint = None if self.is_sharded else _fingerprint(model)
        if self.accelerator.is_fsdp2 and (policy := self.accelerator.state.fsdp_plugin.mixed_precision_policy):
            # accelerate would round the log-probs that the model returns, and the sums of gradients, to bf16.
            policy = dataclasses.replace(policy, output_dtype=None, reduce_dtype=torch.float32)
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
        if not self.has_known_engine and isinstance(model.get_output_embeddings(), BaseTunerLayer):
            self.check_engine("An adapter on the output layer")  # only TRL's scoring serves the other engines
        prepare_layers(model, self)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self.recorder = Recorder(tokenizer, claim_folder=lambda: self.folder.claim())
        self.add_callback(self.recorder)
        # `Trainer` overwrites this, and it would be saved so. Our forward passes each say what they need.
        if use_cache is not None:
            model.config.use_cache = use_cache

    @property
    def is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    @property
    def has_known_engine(self) -> bool:
        """Whether each rank holds whole rows, under an engine whose gathering of weights we follow."""
        is_fsdp1 = self.is_fsdp_enabled and not self.accelerator.is_fsdp2
        return not is_fsdp1 and self.get_cp_size() * self.get_sp_size() * self.get_tp_size() == 1

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.accelerator.mixed_precision == "bf16" else None

    def check_engine(self, method: str) -> None:
        zero = self.accelerator.state.deepspeed_plugin
        if not self.has_known_engine or (zero and not zero.zero_stage):
            raise ValueError(f"{method} runs in one process, or under DDP, FSDP2 or ZeRO stages 1 to 3.")
        if self.is_sharded and getattr(self.model, "is_quantized", False):
            raise ValueError(f"{method} on a quantised model runs in one process or under DDP.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under FSDP2 and ZeRO too, write a plain model with its float32 weights, however checkpoints are sharded."""
        if not (self.is_sharded and self.has_known_engine) or getattr(self.model, "is_quantized", False):
            super().save_model(output_dir, _internal_call)
            return
        self._save(output_dir, whole_state(self.accelerator.unwrap_model(self.model), self.args.should_save))

    def share_weights(self, model: Any) -> None:
        """Under DDP, give `model` rank 0's weights. Those that were drawn at random may differ between ranks."""
        if self.accelerator.num_processes > 1 and self.has_known_engine and not self.is_sharded:
            for weight in plain_weights(model):
                weight.data.copy_(broadcast(weight.data.to(self.accelerator.device).contiguous()))

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        if self.accelerator.mixed_precision != "fp16":  # whose scaler expects overflows, and skips them
            has_overflowed = self.is_deepspeed_enabled and getattr(model.optimizer, "overflow", False)
            self.check_gradients(model, torch.inf if has_overflowed else norm or 0.0, "model")
        return norm

    def check_gradients(self, module: Any, norm: Tensor | float, owner: str) -> None:
        """Stop before gradients that are not finite reach the weights. Their `norm` is the same on every rank."""
        if not math.isfinite(norm):
            module.zero_grad()
            raise on_every_rank(
                FloatingPointError(
                    f"The {owner}'s gradient in step {self.state.global_step + 1} is NaN or infinite, and was not "
                    "applied. Check the data and any loss of your own, or lower `learning_rate`."
                )
            )

    @property
    def _mode(self) -> str:
        """The key under which TRL keeps metrics at present."""
        return "train" if self.model.training else "eval"

    def _record(self, name: str, value: Tensor | float) -> None:
        self._metrics[self._mode][name].append(float(value))

    def _own_rows(self, gathered: Any) -> Any:
        """This rank's part of a tensor or list that holds as many rows from every rank."""
        size = len(gathered) // self.accelerator.num_processes
        start = self.accelerator.process_index * size
        return gathered[start : start + size]

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.accelerator.reduce(x, "sum")

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with adding_gradients_in_place():
            return super().training_step(*args, **kwargs)


def _fingerprint(model: Any) -> str | None:
    """Tells apart frozen bases, which a checkpoint does not hold, by the signs of some of their embeddings.

    Signs survive the rounding of a base that is loaded in another precision.
    """
    table = model.get_input_embeddings().weight
    if table.requires_grad or table.is_meta or table.dim() < 2:
        return None
    return xxhash.xxh3_64(table[:64].signbit().cpu().numpy().tobytes()).hexdigest()


def prepare_layers(model: Any, trainer: Any) -> None:
    # Sharding engines gather weights around the calls of a model's own modules.
    can_go_round = is_fast(model) and not trainer.is_sharded
    speed_up(model, on_cpu=trainer.args.use_cpu and can_go_round)
    if can_go_round:
        fuse_llama_layers(model)
