"""Metrics that are exact means, however the tokens were split over passes and ranks."""

from collections import defaultdict
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor


class Means:
    """Weighted sums, which stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = defaultdict(float)

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        """Add `values` under `weights`, which may be a mask. A value of weight 0 may be anything."""
        weighted = (values.detach().float() * weights).where(weights != 0, 0.0)
        self._sums[name] += torch.stack([weighted.sum(), weights.sum()])

    def pop(self) -> dict[str, float]:
        """The means over all ranks since the last call, for the names that had any weight. Every rank must call it."""
        totals = {name: reduce(pair, "sum").tolist() for name, pair in self._sums.items()}
        self._sums.clear()
        return {name: total / weight for name, (total, weight) in totals.items() if weight}
