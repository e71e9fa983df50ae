"""What a model trains under: one process, DDP, FSDP or DeepSpeed."""

import math

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, broadcast
from torch import Tensor, nn

from ..ranks import on_every_rank
from .sharding import plain_weights


class Engine:
    """
    Attributes:
        is_known: Whether each rank holds whole rows, under an engine whose gathering of weights we follow.
        spreads_weights: Whether no rank holds the policy's whole weights.
    """

    def __init__(self, accelerator: Accelerator, splits_rows: bool = False) -> None:
        self.accelerator, self.device = accelerator, accelerator.device
        zero = accelerator.state.deepspeed_plugin
        self.is_fsdp, self.is_deepspeed = accelerator.distributed_type == DistributedType.FSDP, zero is not None
        self.is_alone = accelerator.distributed_type == DistributedType.NO
        self.is_sharded = self.is_fsdp or self.is_deepspeed
        self.is_known = not splits_rows and (accelerator.is_fsdp2 or not self.is_fsdp)
        self.zero_stage = zero and zero.zero_stage
        self.spreads_weights = self.is_fsdp or self.zero_stage == 3
        self.compute_dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else None

    def check(self, method: str, model: nn.Module) -> None:
        if not self.is_known or self.zero_stage == 0:
            raise ValueError(f"{method} runs in one process, or under DDP, FSDP2 or ZeRO stages 1 to 3.")
        if self.is_sharded and getattr(model, "is_quantized", False):
            raise ValueError(f"{method} on a quantised model runs in one process or under DDP.")

    def share_weights(self, model: nn.Module) -> None:
        """Under DDP, give `model` rank 0's weights. Those that were drawn at random may differ between ranks."""
        if self.accelerator.num_processes > 1 and self.is_known and not self.is_sharded:
            for weight in plain_weights(model):
                weight.data.copy_(broadcast(weight.data.to(self.device).contiguous()))


def check_gradients(module: nn.Module, norm: Tensor | float, owner: str, step: int) -> None:
    """Stop before gradients that are not finite reach the weights. Their `norm` is the same on every rank."""
    if not math.isfinite(norm):
        module.zero_grad()
        raise on_every_rank(
            FloatingPointError(
                f"The {owner}'s gradient in step {step} is NaN or infinite, and was not applied. Check the data and "
                "any loss of your own, or lower `learning_rate`."
            )
        )
