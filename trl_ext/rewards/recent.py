"""Statistics of the scores that depend on neither their unit nor their offset, and recover from an outlier."""

import torch
from torch import Tensor

from .running import RunningMeanStd

_ROLLOUTS_KEPT = 20
# A rollout whose scores all lie this many deviations to one side shows that the reward has moved.
_JUMP = 4.0
# An earlier rollout that alone multiplies the variance by this is an outlier.
_INFLATION = 10.0


class RecentMeanStd(RunningMeanStd):
    """The mean and population variance of the latest rollouts, each of which is one call of `update`.

    Attributes:
        rollouts: The count, mean and variance of each, oldest first.
    """

    def __init__(self) -> None:
        super().__init__(eps=0.0)
        self.rollouts: list[list[float]] = []

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.cpu().double().flatten()
        gaps, reach = x - self.mean.cpu(), _JUMP * float(self.var.sqrt())
        has_jumped = len(x) > 1 and (gaps.min() > reach or gaps.max() < -reach)
        earlier = [] if has_jumped else self.rollouts[1 - _ROLLOUTS_KEPT :]
        self.recall([*earlier, [len(x), float(x.mean()), float(x.var(correction=0))]])

    def recall(self, rollouts: list[list[float]]) -> None:
        """Take the statistics of these `rollouts`."""
        self.rollouts = rollouts
        count, mean, var = _pooled(rollouts) if rollouts else (0.0, 0.0, 1.0)
        # The latest always counts, which bounds its own normalised scores.
        others = [_pooled(rollouts[:index] + rollouts[index + 1 :]) for index in range(len(rollouts) - 1)]
        if others and (calmest := min(others, key=lambda pooled: pooled[2]))[2] * _INFLATION < var:
            count, mean, var = calmest
        is_rounding = var**0.5 <= torch.finfo(torch.float32).eps * abs(mean)
        for name, value in (("count", count), ("mean", mean), ("var", 0.0 if is_rounding else var)):
            setattr(self, name, self.mean.new_tensor(value))

    def forward(self, x: Tensor) -> Tensor:
        """(x - mean) / sqrt(var), or 0 while the scores do not vary."""
        return super().forward(x) if self.var else x * 0.0


def _pooled(rollouts: list[list[float]]) -> tuple[float, float, float]:
    count = sum(size for size, _, _ in rollouts)
    mean = sum(size * centre for size, centre, _ in rollouts) / count
    return count, mean, sum(size * (var + (centre - mean) ** 2) for size, centre, var in rollouts) / count
