"""What SFT and DPO share."""

from typing import Any

from torch import Tensor

from ..hardware import memory_of, tokens_that_fit
from ..models.backbone import without_peft
from .checkpoints import WholeCheckpoints
from .config import BaseConfig


class SupervisedConfig(BaseConfig):
    def __post_init__(self: Any) -> None:
        self.checkpoints_when_needed = self.activation_checkpointing is None and self.gradient_checkpointing is None
        super().__post_init__()


class SupervisedTrainer(WholeCheckpoints):
    """Unless `activation_checkpointing` is set, recomputes activations only for batches that need the memory."""

    def training_step(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        lm = without_peft(self.model)
        if self.args.checkpoints_when_needed and not self.is_sharded:
            needed = inputs["input_ids"].numel() > tokens_that_fit(lm.config, memory_of(self.args.device) // 4)
            if needed and not lm.is_activation_checkpointing:
                lm.activation_checkpointing_enable()
            elif lm.is_activation_checkpointing and not needed:
                lm.activation_checkpointing_disable()
        return super().training_step(model, inputs, *args, **kwargs)
