"""Putting rewards on the scale that the KL penalty and the critic expect."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .recent import RecentMeanStd

# Of the usual variance: a tenth of the usual deviation.
_FLAT_SHARE = 0.01


@dataclass
class Scaled:
    """A rollout's rewards, scaled.

    Attributes:
        scores: (B,), NaN where a row has none.
        token_unit: What rewards for each token are divided by.
        missing_variance: How far the rollout's variance falls short of the usual one, on this scale.
        is_flat: Whether it has several rows, and they all earned about the same.
    """

    scores: Tensor
    token_unit: float
    missing_variance: float
    is_flat: bool


class RewardScale:
    """Standardises scores by `"running"` statistics, by those of each `"batch"`, or by `"none"`, and clips them.

    Attributes:
        scores: The running statistics of the scores.
        totals: Those of all that a completion earns: its score and its rewards for each token.
    """

    def __init__(self, method: str, clip: float | None) -> None:
        self.method, self.clip = method, clip
        self.scores, self.totals = RecentMeanStd(), RecentMeanStd()

    def __call__(self, scores: Tensor, token_sums: Tensor, update: bool) -> Scaled:
        """Scale a rollout, and count it if `update`. In both (B,) tensors, NaN marks a row without such a reward."""
        known = scores[~scores.isnan()]
        totals = torch.stack([scores, token_sums]).nansum(dim=0)[~(scores.isnan() & token_sums.isnan())]
        if update:
            self.totals.update(totals)
        if self.method != "none":
            statistics = self.scores if self.method == "running" else RecentMeanStd()
            if update or self.method == "batch":
                statistics.update(known)
            scores = statistics(scores)

        usual = float(self.totals.var)
        share = float(totals.double().var(correction=0)) / usual if usual and len(totals) else 0.0
        # Beside a normalised score, token rewards are in its unit. Alone, they set the unit themselves.
        sets_unit = self.method != "none" and not len(known) and not self.scores.count
        return Scaled(
            scores if self.clip is None else scores.clamp(-self.clip, self.clip),
            token_unit=usual**0.5 if usual and sets_unit else 1.0,
            missing_variance=max(1 - share, 0.0) * (usual if usual and self.method == "none" else 1.0),
            is_flat=len(totals) > 1 and share < _FLAT_SHARE,
        )

    def state(self) -> dict[str, list[list[float]]]:
        return {"scores": self.scores.rollouts, "totals": self.totals.rollouts}

    def load(self, state: dict[str, list[list[float]]]) -> None:
        self.scores.recall(state["scores"])
        self.totals.recall(state["totals"])
