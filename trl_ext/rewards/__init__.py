"""Reward sources, their checks, and the shaping of scores into per-token rewards."""

from .metric import MetricReward
from .model import ModelReward
from .reasoning import ThinkAnswerReward, think_answer_format
from .running import RunningMeanStd
from .steps import StepReward
from .text import text_of

__all__ = [
    "MetricReward",
    "ModelReward",
    "RunningMeanStd",
    "StepReward",
    "ThinkAnswerReward",
    "text_of",
    "think_answer_format",
]
