"""Losses: tensors in, tensors out."""

from .kd import kd_loss
from .kl import kl_estimate
from .lm import lm_loss
from .value import clipped_value_loss

__all__ = ["clipped_value_loss", "kd_loss", "kl_estimate", "lm_loss"]
