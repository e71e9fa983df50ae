"""The critic's loss."""

import torch
from torch import Tensor


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float | None
) -> tuple[Tensor, Tensor]:
    """Per token, 0.5 * max((V - R)^2, (clip(V, V_old +- cliprange) - R)^2), and whether the clip decided it."""
    error = (values - returns).square()
    if cliprange is None:
        return 0.5 * error, torch.zeros_like(error, dtype=torch.bool)
    clipped_error = (values.clamp(old_values - cliprange, old_values + cliprange) - returns).square()
    return 0.5 * torch.maximum(error, clipped_error), clipped_error > error
