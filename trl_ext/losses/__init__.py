"""Losses: tensors in, tensors out."""

from .kl import kl_estimate
from .value import clipped_value_loss

__all__ = ["clipped_value_loss", "kl_estimate"]
