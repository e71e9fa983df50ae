"""Values in closed form: a ridge regression of returns on the policy's last hidden states.

That the policy's own states predict the return is from POISE (arXiv 2605.07579).
"""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import torch
from accelerate.utils import gather
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..files import check_format
from ..ranks import own_rows, sum_over_ranks

FORMAT_VERSION = 1
_FILE = "critic_probe.safetensors"
# For each completion in memory, on features of unit total variance. Under the last, the value is the mean return.
RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, torch.inf)
# The share added of what a prompt's other samples earned beyond their values. At 1, with the last ridge, that is RLOO.
SIBLING_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_MEMORY = 0.9  # the weight that each rollout leaves to those before it
_MOST_FEATURES = 1024
_POSITION_SCALE = 3.0  # one feature that dense rewards rest on, so it is hardly penalised


@dataclass(frozen=True)
class Probe:
    """Sums over past rollouts and all ranks, in float64. A state's features are its hidden state, position and 1.

    Attributes:
        errors: (ridges, sibling shares), each choice's squared error on rollouts that it had not yet learnt from.
    """

    gram: Tensor
    moments: Tensor
    errors: Tensor
    completions: Tensor

    @classmethod
    def empty(cls, features: int, device: torch.device) -> Self:
        shapes = (features + 2, features + 2), (features + 2,), (len(RIDGES), len(SIBLING_SHARES)), ()
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    def save(self, folder: Path) -> None:
        save_file(vars(self), folder / _FILE, {"format_version": str(FORMAT_VERSION)})

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        with safe_open(folder / _FILE, "pt") as file:
            check_format(folder / _FILE, int(file.metadata()["format_version"]), FORMAT_VERSION)
            return cls(**{entry.name: file.get_tensor(entry.name).to(device) for entry in fields(cls)})

    @property
    def choice(self) -> tuple[int, int]:
        """The indices of the best ridge and sibling share so far. Of those equal within rounding, the last."""
        ridge, share = (self.errors <= self.errors.min() * 1.0001).nonzero()[-1].tolist()
        return ridge, share

    def solve(self, with_position: bool = True) -> Tensor:
        """(features + 2, ridges) weights."""
        count = self.gram[-1, -1].clamp(min=1e-12)
        mean, mean_return = self.gram[-1, :-1] / count, self.moments[-1] / count
        covariance = self.gram[:-1, :-1] / count - mean.outer(mean)
        variance = covariance.diagonal()
        # A feature that has not varied by more than rounding is left out.
        scale = (variance * (len(mean) - 1)).rsqrt().where(variance > 1e-9 * mean.square() + 1e-20, 0.0)
        scale[-1] *= (len(mean) - 1) ** 0.5 * _POSITION_SCALE * with_position
        spectrum, basis = torch.linalg.eigh(covariance * scale.outer(scale))
        along = basis.T @ (scale * (self.moments[:-1] / count - mean * mean_return))
        ridges = spectrum.new_tensor(RIDGES) / self.completions.clamp(min=1)
        weights = scale[:, None] * (basis @ (along[:, None] / (spectrum.clamp(min=0)[:, None] + ridges)))
        return torch.cat([weights, (mean_return - mean @ weights)[None]])

    def after(self, features: Tensor, returns: Tensor, weights: Tensor, errors: Tensor, completions: Tensor) -> Self:
        """With this rank's part of one more rollout: (states, features + 2) `features` with `returns` and `weights`."""
        weighted = features.double() * weights[:, None]
        new = weighted.T @ features.double(), weighted.T @ returns.double(), errors.double(), completions.double()
        sums = zip(vars(self).items(), new, strict=True)
        return replace(self, **{name: _MEMORY * old + sum_over_ranks(x) for (name, old), x in sums})


def projection(width: int, device: torch.device) -> Tensor | None:
    """For wide models, a fixed random map to fewer features, which bounds the cost of solving."""
    if width <= _MOST_FEATURES:
        return None
    return torch.randn(width, _MOST_FEATURES, generator=torch.Generator().manual_seed(0)).to(device) / width**0.5


def thinned(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions to learn from, and how many each stands for: the first 32, then 16 for each doubling.

    The returns of one completion are much alike, so this loses little, and memory hardly grows with the length.
    """
    positions = torch.arange(width, device=device)
    gaps = 2 ** (torch.frexp(positions.float()).exponent - 5).clamp(min=0)
    return positions[positions % gaps == 0], gaps[positions % gaps == 0]


def mean_of_others(x: Tensor, counts: Tensor, group_size: int) -> Tensor:
    """For each of this rank's rows of `x` (B, n), the mean over the other rows that `counts` in its group, or 0.

    With a `group_size` of 1, the rows of all ranks are one group.
    """
    x, counts = gather((x.where(counts[:, None], 0.0), counts.float()))
    size = group_size if group_size > 1 else len(x)
    x, counts = x.unflatten(0, (-1, size)), counts.view(-1, size, 1)
    means = (x.sum(dim=1, keepdim=True) - x) / (counts.sum(dim=1, keepdim=True) - counts).clamp(min=1)
    return own_rows(means.flatten(0, 1))
