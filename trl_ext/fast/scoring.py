"""Scoring padded batches: the same call and results as TRL's fused LM head, with less work."""

import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head

from ..losses.lm import IGNORED, token_mean
from ..models.backbone import (
    Model,
    adapts_only_layers,
    backbone_of,
    count_positions_after_prompts,
    position_inputs,
    run_whole,
    without_peft,
    wrappers_of,
)
from ..models.internals import attention_name
from ..models.stock import is_altered, is_altered_anywhere, is_held_by_trl, patch_of
from ..overrides import replaced
from .architectures import has_fast_path
from .attention import run_backbone
from .called_head import CalledHead
from .lm_head import Head, LMHead, has_matrix_head, output_layer
from .packing import Packing, padding_free_rows, unpadded_rows

_FAST_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels", "use_cache", "output_router_logits"}
# A padding-free batch also has these, which say nothing that its positions do not.
_FAST_INPUTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_Scorer = Callable[..., dict[str, Tensor]]


@dataclass
class ScoredTokens(FusedCausalLMOutput):
    """TRL's per-token results, and the (B, T, H) last hidden states."""

    hidden: Tensor | None = None


def is_fast(model: Model) -> bool:
    """Whether the fast path serves `model` as it is now. That packs rows, and goes round all but the backbone."""
    return has_fast_path(without_peft(model)) and adapts_only_layers(model) and not is_altered_anywhere(model)


def can_score_in_parts(model: Model) -> bool:
    """Whether `run_padded` and then `LMHead.of` give the logits of `model`, which are then never held all at once."""
    return is_fast(model) or (adapts_only_layers(model) and _ends_in_a_matrix(model))


def _ends_in_a_matrix(model: Model) -> bool:
    """Whether TRL's fused head is right for `model`: it calls the backbone, and reads the output layer's weight."""
    return has_matrix_head(without_peft(model)) and not any(map(is_altered, wrappers_of(model)))


def run_padded(model: Model, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> ModelOutput:
    """Run the backbone of `model` on padded rows, packing them if it can. The outputs on padding mean nothing."""
    if not adapts_only_layers(model):
        kwargs["use_cache"] = False
        _, hidden = run_whole(model, input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        return BaseModelOutput(last_hidden_state=hidden)
    return _run_backbone(backbone_of(model), is_fast(model), input_ids, attention_mask, **kwargs)


def _run_backbone(
    backbone: PreTrainedModel, packs: bool, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> ModelOutput:
    kwargs.pop("use_cache", None)
    rows = _rows(input_ids, attention_mask, kwargs.get("position_ids")) if packs else None
    if rows is None or (attention_mask is None and "flash" in attention_name(backbone.config)):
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
    model: Model,
    temperature: float = 1.0,
    outputs: tuple[str, ...] = ("log_probs",),
    cast_lm_head_to_fp32: bool = False,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """Make `model(..., fused_lm_head=True)` return `ScoredTokens`, by the quickest way that is right at that call.

    A call may bring its own `score_tokens(head, hidden, targets)` to use in the place of `LMHead.statistics`.
    """
    lm = without_peft(model)
    if model is not lm and patch_of(model) is None:  # TRL may have put its head on the PEFT wrapper, where it fails
        vars(model).pop("forward", None)
    count_positions_after_prompts(model)
    add_fused_lm_head(lm, temperature, cast_lm_head_to_fp32, outputs)
    beneath = lm.forward

    @functools.wraps(type(lm).forward)  # `generate` checks its arguments against this signature
    def forward(self: PreTrainedModel, *args: Any, score_with: Callable | None = None, **kwargs: Any) -> Any:
        if score_with is None:
            return beneath(*args, **kwargs)
        return score_with(self, *args, **{name: value for name, value in kwargs.items() if value is not None})

    @functools.wraps(nn.Module._call_impl)
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plain_call = functools.partial(type(module)._call_impl, module, *args)
        # A TRL trainer that is given the model later has settings of its own.
        if is_held_by_trl(without_peft(module)) or not kwargs.pop("fused_lm_head", False):
            return plain_call(**kwargs)
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        own_scores = inputs.pop("score_tokens", None)
        score_tokens = own_scores or functools.partial(_statistics, temperature=temperature, wanted=outputs)
        is_known = not args and inputs.keys() <= _FAST_INPUTS and has_fast_path(without_peft(module))
        packs = is_known and is_fast(module)
        with autocast():
            if packs or ((is_known or own_scores) and can_score_in_parts(module)):
                return plain_call(
                    **inputs, score_with=functools.partial(_score, packs, score_tokens, cast_lm_head_to_fp32)
                )
            if not own_scores and _ends_in_a_matrix(module):
                output, hidden = run_whole(module, plain_call, **inputs, fused_lm_head=True)  # TRL's own head
                return ScoredTokens(**output, hidden=hidden)
            return _score_logits(module, plain_call, score_tokens, **inputs)

    vars(forward)["beneath"] = beneath
    lm.forward = types.MethodType(forward, lm)
    vars(lm).pop("_call_impl", None)  # an earlier trainer's, from before an adapter was added
    # Outside even the model's hooks, so that they and any patch can be shown an ordinary call with its logits.
    vars(model)["_call_impl"] = types.MethodType(call, model)


def _statistics(head: Head, hidden: Tensor, targets: Tensor, **settings: Any) -> dict[str, Tensor]:
    return head.statistics(hidden, targets, **settings)


def _score(
    packs: bool, score_tokens: _Scorer, precise: bool, lm: PreTrainedModel, labels: Tensor, **inputs: Any
) -> ScoredTokens:
    output = _run_backbone(lm.base_model, packs, **inputs)
    hidden, targets = output.last_hidden_state, labels[:, 1:]
    mask = targets != IGNORED
    states, targets = hidden[:, :-1][mask], targets[mask]
    if has_matrix_head(lm):
        # As a call of the output layer, around which FSDP and ZeRO gather that layer's weights.
        with replaced(layer := output_layer(lm), forward=lambda x: score_tokens(LMHead.of(lm, precise), x, targets)):
            statistics = layer(states)
    else:
        statistics = score_tokens(LMHead.of(lm, precise), states, targets)
    aux_loss = None
    if routers := output.get("router_logits"):
        experts, chosen = routers[0].size(-1), lm.config.num_experts_per_tok
        aux_loss = load_balancing_loss_func(routers, experts, chosen, inputs.get("attention_mask"))
    return _padded(statistics, mask, hidden, aux_loss)


def _score_logits(
    model: Model, call: Callable, score: _Scorer, labels: Tensor, support_ids: Tensor | None = None, **inputs: Any
) -> ScoredTokens:
    """From the model's own forward pass, which holds the logits of every position."""
    output, hidden = run_whole(model, call, **{"use_cache": False} | inputs)
    logits, targets = output.logits[:, :-1], labels[:, 1:].to(output.logits.device)
    mask = targets != IGNORED
    support = {} if support_ids is None else {"support": support_ids[:, 1:][mask]}
    # The states that this head gets are logits already.
    statistics = score(CalledHead(Tensor.float, logits.size(-1)), logits[mask], targets[mask], **support)
    return _padded(statistics, mask, hidden, getattr(output, "aux_loss", None))


def _padded(scores: dict[str, Tensor], mask: Tensor, hidden: Tensor | None, aux_loss: Tensor | None) -> ScoredTokens:
    padded = {name: x.new_zeros(mask.shape).masked_scatter(mask, x) for name, x in scores.items()}
    loss = -token_mean(scores["log_probs"])
    return ScoredTokens(loss=loss, label_mask=mask, aux_loss=aux_loss, hidden=hidden, **padded)
