"""One attention function for packed rows and for decoding, plugged in through transformers' `AttentionInterface`."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils import ModelOutput

from ..models.internals import with_attention
from .cpu_layers import compute_dtype

_IMPLEMENTATION = "trl_ext"


@dataclass
class Attention:
    """One layer's attention, apart from which tokens may see which."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None
    dropout: float

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attend (rows, heads, length, D) tensors under a `mask` to add to the scores, or causally without one."""
        if key.size(1) < query.size(1):  # `enable_gqa` with a mask would leave a GPU only its slowest kernel
            key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
        if self.softcap is None:
            return F.scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scale
            )
        scores = (query @ key.mT).float() * self.scale
        scores = self.softcap * torch.tanh(scores / self.softcap)
        if mask is None:
            mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
        return F.dropout((scores + mask).softmax(dim=-1), self.dropout).to(value.dtype) @ value


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask of 0 and -inf, made once for all layers. torch would make it from a boolean one on each call."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


class Layout(Protocol):
    """Knows how the tokens of a forward pass make up rows."""

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map (tokens, heads, D) queries, keys and values to (tokens, heads, D) outputs."""


def run_backbone(
    backbone: PreTrainedModel, tokens: Tensor, positions: Tensor, layout: Layout, **kwargs: Any
) -> ModelOutput:
    """Run `backbone` on a flat list of tokens, which `layout` arranges into rows."""
    if not hasattr(backbone, "follows_layouts"):
        _follow_layouts(backbone)
    # transformers takes any 4-D mask as ready, and so builds none.
    unused_mask = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return backbone(
        input_ids=tokens[None],
        position_ids=positions[None],
        attention_mask=unused_mask,
        use_cache=False,
        row_layout=layout,
        **kwargs,
    )


def _follow_layouts(backbone: PreTrainedModel) -> None:
    """Switch each attention module to our function for just those calls that carry a layout.

    Hooks on the modules also fire when activation checkpointing replays a layer, and leave every other call as it was.
    """
    for module in backbone.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(_switch, with_kwargs=True)
            module.register_forward_hook(_switch_back, with_kwargs=True, always_call=True)
    backbone.follows_layouts = True


def _switch(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if "row_layout" in kwargs:
        vars(module)["config"] = with_attention(module.config, _IMPLEMENTATION)


def _switch_back(module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if "row_layout" in kwargs:
        vars(module)["config"] = module.config.viewed


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    row_layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    attention = Attention(module.layer_idx, scaling or query.size(-1) ** -0.5, sliding_window, softcap, dropout)
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    query, key, value = (x[0].transpose(0, 1).to(compute_dtype(value)) for x in (query, key, value))
    return row_layout.attend(attention, query, key, value)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
