"""Frozen models: the reference that the policy is kept near, and a teacher."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from ..fast.scoring import add_fast_scoring, is_fast
from ..models.backbone import backbone_of
from ..models.copying import twin
from ..models.preparation import freeze, keep_updates_exact, narrow_embeddings, run_head_in_float32
from ..models.sharding import from_rank_0, shard, whole
from ..models.stock import is_stock
from .opening import language_model, load_companion, open_companion

_FILE = "reference.safetensors"


def frozen_companion(source: Any, trainer: Any, argument: str, stays_fixed: bool = True) -> Any:
    """`source` (an id, path or model) frozen on the trainer's device. The policy's own weights are copied first."""
    source = language_model(source, argument)
    model = source if source is trainer.model else open_companion(source, trainer, argument)
    if trainer.is_sharded:
        return _sharded(twin(model, share_frozen=False), trainer)
    if set(model.parameters()) & set(trainer.model.parameters()):
        model = twin(model, share_frozen=stays_fixed)
    can_round = stays_fixed and model is not source and is_fast(model) and all(map(is_stock, model.modules()))
    dtype = trainer.compute_dtype if can_round else None
    # Frozen embeddings may be shared with the policy, and a tied output layer may be asked for in float32.
    if dtype and model.get_input_embeddings().weight.requires_grad and not _has_float32_head(trainer):
        narrow_embeddings(model, dtype)
    return freeze(model, dtype).to(trainer.accelerator.device)


def _has_float32_head(trainer: Any) -> bool:
    return getattr(trainer.args, "cast_lm_head_to_fp32", False)


def _sharded(model: Any, trainer: Any) -> Any:
    """Whichever engine the policy has, FSDP2 spreads the backbone. The output layer stays whole."""
    device = trainer.accelerator.device
    for weight in model.parameters():  # not buffers, such as rotary frequencies
        weight.data = weight.data.to(trainer.compute_dtype or weight.dtype)
    shard(backbone_of(freeze(model, None)), device)
    from_rank_0(model, device)
    return model


def dpo_reference(policy: Any, given: Any, args: Any, peft_config: Any) -> Any:
    """The `ref_model` to give TRL's DPO trainer, or `None` where the one that it finds by itself is right."""
    if given is not None:
        given = load_companion(given, args) if isinstance(given, str | Path) else language_model(given, "ref_model")
        is_part_of_policy = not isinstance(policy, str) and set(given.parameters()) & set(policy.parameters())
        return twin(given).requires_grad_(False) if is_part_of_policy else given
    if isinstance(policy, PeftModel):
        # TRL copies the adapter named "default", and switches all others off for good.
        return None if policy.active_adapters == ["default"] else twin(policy).requires_grad_(False)
    if isinstance(policy, str) or peft_config is not None or args.precompute_ref_log_probs:
        return None
    # TRL would reload the reference from the policy's path, and so miss any change made in memory.
    keep_updates_exact(policy)
    return twin(policy, share_frozen=False).requires_grad_(False)


class Reference:
    """The given model, or else the policy as it is now, sharing whatever the policy keeps frozen."""

    def __init__(self, trainer: Any, given: Any = None) -> None:
        args, policy = trainer.args, trainer.model
        self.model = frozen_companion(policy if given is None else given, trainer, "ref_model", not args.sync_ref_model)
        if args.cast_lm_head_to_fp32:
            run_head_in_float32(self.model)
        add_fast_scoring(self.model, args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
        # What came from the policy cannot be rebuilt on a resume, so checkpoints carry it.
        trained = {
            name
            for name, weight in policy.named_parameters(remove_duplicate=False)
            if weight.requires_grad and given is None
        }
        self._saved = {name for name, _ in self.model.named_parameters() if name in trained or args.sync_ref_model}
        self._should_save = args.should_save

    def save(self, folder: Path) -> None:
        gathered = ((name, whole(weight)) for name, weight in self.model.named_parameters() if name in self._saved)
        if weights := {name: weight.cpu().contiguous() for name, weight in gathered if self._should_save}:
            save_file(weights, folder / _FILE)

    def load(self, folder: Path) -> None:
        if self._saved and (folder / _FILE).exists():
            saved = load_file(folder / _FILE)
            for name, weight in self.model.named_parameters():
                # The policy that this run was given may have rounder embeddings than the one that was saved.
                if name in saved and saved[name].itemsize > weight.itemsize and not isinstance(weight, DTensor):
                    weight.data = weight.data.to(saved[name].dtype)
            self.model.load_state_dict(saved, strict=False)
