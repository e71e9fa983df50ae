"""Linear layers readied for many small products with weights that do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.preparation import LINEAR_LAYERS


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a product with `weight` runs here and now."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _has_onednn(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def fixed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """`F.linear` for inputs of about `rows` rows, with `weight` cast, and on a CPU tiled, once and not on each call."""
    dtype = compute_dtype(weight)
    weight = weight.detach().to(dtype)
    bias = None if bias is None else bias.detach().to(dtype)
    if not _has_onednn(weight):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    tiled = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), tiled, bias, "none", [], "")


@contextmanager
def fixed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Run the plain linear layers of `model` as `fixed_linear` for the length of the block."""
    layers: list = [layer for layer in model.modules() if type(layer) in LINEAR_LAYERS and "forward" not in vars(layer)]
    try:
        for layer in layers:
            weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
            layer.forward = fixed_linear(weight, layer.bias, rows)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
