"""Linear layers readied for many small products with weights that do not change."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.stock import is_stock_linear
from ..overrides import replaced
from .cpu_layers import compute_dtype, has_onednn, matrix
from .llama_layer import joined_bias, joined_projections
from .llama_ops import stacked


def fixed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """`F.linear` for inputs of about `rows` rows, with `weight` cast, and on a CPU tiled, once and not on each call."""
    dtype = compute_dtype(weight)
    weight = weight.detach().to(dtype)
    bias = None if bias is None else bias.detach().to(dtype)
    if not has_onednn(weight):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    tiled = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), tiled, bias, "none", [], "")


@contextmanager
def fixed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Run the plain linear layers of `model` as `fixed_linear` for the length of the block."""
    with ExitStack() as stack:
        joined = set()
        for norm, layers in joined_projections(model):
            weight = stacked([layer.weight for layer in layers], compute_dtype(norm.weight))
            stack.enter_context(replaced(norm, fixed_projection=fixed_linear(weight, joined_bias(layers), rows)))
            joined.update(layers)
        for layer in model.modules():
            if is_stock_linear(layer) and layer not in joined:
                stack.enter_context(replaced(layer, forward=_fixed_forward(layer, rows)))
        yield


def _fixed_forward(layer: Any, rows: int) -> Callable[[Tensor], Tensor]:
    fixed, weights = fixed_linear(matrix(layer), layer.bias, rows), layer._parameters
    own = dict(weights)

    def forward(x: Tensor) -> Tensor:
        # An adapter with `target_parameters` gives the layer another weight for the length of a call.
        is_own = weights.get("weight") is own["weight"] and weights.get("bias") is own["bias"]
        return fixed(x) if is_own else type(layer).forward(layer, x)

    return forward
