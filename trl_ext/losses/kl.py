"""Per-token estimates of KL(policy || reference), from tokens that the policy sampled."""

from collections.abc import Callable

import torch
from torch import Tensor

# exp(20) is already an overwhelming penalty, and leaves float32 room to square its gradient.
MAX_LOG_RATIO = 20.0


def _k3(log_ratio: Tensor) -> Tensor:
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return torch.expm1(-log_ratio) + log_ratio


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _k3,
    "abs": torch.abs,
}


def kl_estimate(logps: Tensor, ref_logps: Tensor, estimator: str = "k1") -> Tensor:
    """One of `KL_ESTIMATORS`, applied to each token's log pi - log ref."""
    return KL_ESTIMATORS[estimator](logps.float() - ref_logps.float())


def adapt_kl_coefficient(beta: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """Move `beta` so as to bring `kl` to `target`: the controller of Ziegler et al., arXiv 1909.08593."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return beta * (1 + error * min(samples / horizon, 1.0))
