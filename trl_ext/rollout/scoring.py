"""Scoring padded batches: the same call and results as TRL's fused LM head, with less work."""

import functools
import types
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import FusedCausalLMOutput

from ..models.backbone import position_inputs, without_peft
from .attention import has_fast_path, run_backbone
from .lm_head import LMHead
from .packing import Packing, unpadded_rows

_FAST_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels", "use_cache", "output_router_logits"}


@dataclass
class ScoredTokens(FusedCausalLMOutput):
    """TRL's per-token results, and the (B, T, H) last hidden states that a value head reads."""

    hidden: Tensor | None = None


def is_fast(model: PreTrainedModel | PeftModel) -> bool:
    """Whether the fast path serves `model`. It goes round the PEFT wrapper, so the adapter must live in the layers."""
    if isinstance(model, PeftModel):
        adapter = model.active_peft_config
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return False
    return has_fast_path(without_peft(model))


def run_padded(
    backbone: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """Run `backbone` on padded rows, packing them if it can. The outputs on padding mean nothing."""
    kwargs.pop("use_cache", None)
    if attention_mask is None or "position_ids" in kwargs or not has_fast_path(backbone):
        kwargs = position_inputs(backbone, attention_mask) | kwargs
        return backbone(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **kwargs)
    packing = Packing(unpadded_rows(input_ids, attention_mask), input_ids.device)
    output = run_backbone(backbone, packing.tokens, packing.positions, packing, **kwargs)
    slots = packing.padded_slots(attention_mask).flatten()
    output.last_hidden_state = output.last_hidden_state[0].index_select(0, slots).unflatten(0, input_ids.shape)
    if output.get("router_logits"):
        output.router_logits = tuple(logits.index_select(0, slots) for logits in output.router_logits)
    return output


def add_fast_scoring(
    model: PreTrainedModel | PeftModel,
    temperature: float = 1.0,
    outputs: tuple[str, ...] = ("log_probs",),
    cast_lm_head_to_fp32: bool = False,
) -> None:
    """Make `model(..., fused_lm_head=True)` return `ScoredTokens`. Call it after TRL's `add_fused_lm_head`."""
    fast, lm = is_fast(model), without_peft(model)
    trl_forward = lm.forward

    @functools.wraps(type(lm).forward)  # `generate` checks its arguments against this signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return trl_forward(*args, **kwargs)
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        if fast and not args and inputs.keys() <= _FAST_INPUTS:
            return _score(self, LMHead.of(self, cast_lm_head_to_fp32), temperature, outputs, **inputs)
        return _score_with_trl(self, functools.partial(trl_forward, *args, fused_lm_head=True), inputs)

    lm.forward = types.MethodType(forward, lm)


def _score(
    lm: PreTrainedModel, head: LMHead, temperature: float, outputs: tuple[str, ...], labels: Tensor, **inputs: Any
) -> ScoredTokens:
    output = run_padded(lm.base_model, **inputs)
    hidden, targets = output.last_hidden_state, labels[:, 1:]
    mask = targets != -100
    statistics = head.statistics(hidden[:, :-1][mask], targets[mask], temperature, outputs)
    padded = {name: x.new_zeros(mask.shape).masked_scatter(mask, x) for name, x in statistics.items()}
    loss = -statistics["log_probs"].sum() / mask.sum().clamp(min=1)
    aux_loss = None
    if routers := output.get("router_logits"):
        experts, chosen = routers[0].size(-1), lm.config.num_experts_per_tok
        aux_loss = load_balancing_loss_func(routers, experts, chosen, inputs.get("attention_mask"))
    return ScoredTokens(loss=loss, label_mask=mask, aux_loss=aux_loss, hidden=hidden, **padded)


def _score_with_trl(lm: PreTrainedModel, fused_forward: Any, inputs: dict[str, Any]) -> ScoredTokens:
    hidden: list[torch.Tensor] = []
    with lm.base_model.register_forward_hook(lambda _, args, output: hidden.append(output.last_hidden_state)):
        output = fused_forward(**position_inputs(lm.base_model, inputs.get("attention_mask")) | inputs)
    return ScoredTokens(**output, hidden=hidden[-1])
