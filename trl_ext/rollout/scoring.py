"""Scoring padded batches: the same call and results as TRL's fused LM head, with less work."""

import functools
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import FusedCausalLMOutput

from ..models.backbone import position_inputs, without_peft
from ..overrides import replaced
from .attention import has_fast_path, run_backbone
from .lm_head import LMHead
from .packing import Packing, padding_free_rows, unpadded_rows

_FAST_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels", "use_cache", "output_router_logits"}
# A padding-free batch also has these, which say nothing that its positions do not.
_FAST_INPUTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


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
    rows = _rows(input_ids, attention_mask, kwargs.get("position_ids")) if has_fast_path(backbone) else None
    if rows is None or (attention_mask is None and "flash" in backbone.config._attn_implementation):
        kwargs = position_inputs(backbone, attention_mask) | kwargs
        return backbone(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **kwargs)
    packing = Packing(rows, input_ids.device)
    routing = {"output_router_logits": True} if kwargs.get("output_router_logits") else {}
    output = run_backbone(backbone, packing.tokens, packing.positions, packing, **routing)
    slots = packing.padded_slots(torch.ones_like(input_ids) if attention_mask is None else attention_mask).flatten()
    output.last_hidden_state = output.last_hidden_state[0].index_select(0, slots).unflatten(0, input_ids.shape)
    if output.get("router_logits"):
        output.router_logits = tuple(logits.index_select(0, slots) for logits in output.router_logits)
    return output


def _rows(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> list[np.ndarray] | None:
    """The texts of a padded or a padding-free batch, or `None` if it says anything else about its positions."""
    if position_ids is None:
        return None if attention_mask is None else unpadded_rows(input_ids, attention_mask)
    positions = position_ids.flatten().cpu().numpy()
    counts_from_zero = positions[0] == 0 and ((positions[1:] == 0) | (np.diff(positions) == 1)).all()
    if attention_mask is not None or position_ids.shape != input_ids.shape or not counts_from_zero:
        return None
    return padding_free_rows(input_ids, position_ids)


def add_fast_scoring(
    model: PreTrainedModel | PeftModel,
    temperature: float = 1.0,
    outputs: tuple[str, ...] = ("log_probs",),
    cast_lm_head_to_fp32: bool = False,
) -> None:
    """Make `model(..., fused_lm_head=True)` return `ScoredTokens`. Call it after TRL's `add_fused_lm_head`.

    A call may bring its own `score_tokens(head, hidden, targets)` to use in the place of `LMHead.statistics`.
    """
    fast, lm = is_fast(model), without_peft(model)
    trl_forward = lm.forward

    @functools.wraps(type(lm).forward)  # `generate` checks its arguments against this signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return trl_forward(*args, **kwargs)
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        score_tokens = inputs.pop("score_tokens", None)
        if score_tokens or (fast and not args and inputs.keys() <= _FAST_INPUTS):
            score_tokens = score_tokens or functools.partial(LMHead.statistics, temperature=temperature, wanted=outputs)
            return _score(self, functools.partial(_as_output_layer, self, score_tokens, cast_lm_head_to_fp32), **inputs)
        return _score_with_trl(self, functools.partial(trl_forward, *args, fused_lm_head=True), inputs)

    lm.forward = types.MethodType(forward, lm)


def _as_output_layer(lm: PreTrainedModel, score_tokens: Any, precise: bool, hidden: Tensor, targets: Tensor) -> Any:
    """Run `score_tokens` as a call of the output layer, around which FSDP and ZeRO gather that layer's weights."""
    layer = lm.get_output_embeddings()
    with replaced(layer, forward=lambda hidden: score_tokens(LMHead.of(lm, precise), hidden, targets)):
        return layer(hidden)


def _score(lm: PreTrainedModel, score_tokens: Any, labels: Tensor, **inputs: Any) -> ScoredTokens:
    output = run_padded(lm.base_model, **inputs)
    hidden, targets = output.last_hidden_state, labels[:, 1:]
    mask = targets != -100
    statistics = score_tokens(hidden[:, :-1][mask], targets[mask])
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
        output = fused_forward(
            **position_inputs(lm.base_model, inputs.get("attention_mask"), inputs.get("input_ids")) | inputs
        )
    return ScoredTokens(**output, hidden=hidden[-1])
