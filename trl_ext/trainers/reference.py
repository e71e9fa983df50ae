"""Frozen models: the reference that the policy is kept near, and a teacher."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from trl.trainer.utils import add_fused_lm_head

from ..models.backbone import without_peft
from ..models.preparation import freeze, twin
from ..rollout.scoring import add_fast_scoring, is_fast
from .opening import open_companion

_FILE = "reference.safetensors"


def frozen_companion(source: Any, trainer: Any, argument: str, stays_fixed: bool = True) -> Any:
    """`source` (an id, path or model) frozen on the trainer's device. The policy's own weights are copied first."""
    model = source if source is trainer.model else open_companion(source, trainer, argument)
    if set(model.parameters()) & set(trainer.model.parameters()):
        model = twin(model, share_frozen=stays_fixed)
    can_round = stays_fixed and model is not source and is_fast(model) and not isinstance(model, PeftModel)
    is_bf16 = trainer.accelerator.mixed_precision == "bf16"
    return freeze(model, torch.bfloat16 if can_round and is_bf16 else None).to(trainer.accelerator.device)


class Reference:
    """The given model, or else the policy as it is now, sharing whatever the policy keeps frozen."""

    def __init__(self, trainer: Any, given: Any = None) -> None:
        args, policy = trainer.args, trainer.model
        self.model = frozen_companion(policy if given is None else given, trainer, "ref_model", not args.sync_ref_model)
        add_fused_lm_head(without_peft(self.model), args.temperature, args.cast_lm_head_to_fp32)
        add_fast_scoring(self.model, args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
        # What came from the policy cannot be rebuilt on a resume, so checkpoints carry it.
        shared = set(policy.parameters())
        own = {name: weight for name, weight in self.model.named_parameters() if weight not in shared}
        self._saved_weights = own if given is None or args.sync_ref_model else {}
        self._should_save = args.should_save

    def save(self, folder: Path) -> None:
        if self._saved_weights and self._should_save:
            save_file({name: weight.contiguous() for name, weight in self._saved_weights.items()}, folder / _FILE)

    def load(self, folder: Path) -> None:
        if self._saved_weights and (folder / _FILE).exists():
            for name, saved in load_file(folder / _FILE).items():
                self._saved_weights[name].data.copy_(saved)
