"""The frozen model that the policy is kept near."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from trl.trainer.utils import add_fused_lm_head

from ..models.backbone import without_peft
from ..models.preparation import freeze, twin
from ..rollout.scoring import add_fast_scoring, is_fast
from .base import open_companion

_FILE = "reference.safetensors"


class Reference:
    """The given model, or else the policy as it is now, sharing whatever the policy keeps frozen."""

    def __init__(self, trainer: Any, given: Any = None) -> None:
        args, policy = trainer.args, trainer.model
        source = policy if given is None else open_companion(given, trainer, "ref_model")
        model = twin(source, share_frozen=not args.sync_ref_model) if source is policy or source is given else source
        # A reference that follows the policy cannot be rebuilt on a resume, so checkpoints carry it.
        follows_policy = source is policy or args.sync_ref_model
        self._own_weights = {
            name: weight
            for name, weight in model.named_parameters()
            if follows_policy and (weight.requires_grad or args.sync_ref_model)
        }
        can_round = is_fast(model) and not isinstance(model, PeftModel) and not args.sync_ref_model
        freeze(model, torch.bfloat16 if can_round and trainer.accelerator.mixed_precision == "bf16" else None)
        add_fused_lm_head(without_peft(model), args.temperature, args.cast_lm_head_to_fp32)
        add_fast_scoring(model, args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
        self.model = model.to(trainer.accelerator.device)
        self._should_save = args.should_save

    def save(self, folder: Path) -> None:
        if self._own_weights and self._should_save:
            save_file({name: weight.contiguous() for name, weight in self._own_weights.items()}, folder / _FILE)

    def load(self, folder: Path) -> None:
        if self._own_weights and (folder / _FILE).exists():
            for name, saved in load_file(folder / _FILE).items():
                self._own_weights[name].data.copy_(saved)
