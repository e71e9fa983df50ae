"""Reward sources, their checks, and the shaping of scores into per-token rewards."""

from .model import ModelReward
from .running import RunningMeanStd

__all__ = ["ModelReward", "RunningMeanStd"]
