"""Running statistics of the scores."""

from typing import Any, Self

import torch
from torch import Tensor, nn


class RunningMeanStd(nn.Module):
    """The mean and population variance of everything seen so far, in float64.

    `update(x)` adds values. Calling the module gives (x - mean) / sqrt(var + eps), and changes nothing.
    """

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for name, start in (("mean", 0.0), ("var", 1.0), ("count", 0.0)):
            self.register_buffer(name, torch.tensor(start, dtype=torch.float64))

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        x = x.to(self.mean.device).double().flatten()
        if not x.isfinite().all():
            raise ValueError(
                f"Cannot add NaN or infinity to the statistics: element {int((~x.isfinite()).nonzero()[0])}."
            )
        if len(x) == 0:
            return
        count = self.count + len(x)
        old_share, new_share = self.count / count, len(x) / count
        shift = x.mean() - self.mean
        self.var = old_share * self.var + new_share * x.var(correction=0) + old_share * new_share * shift.square()
        self.mean = self.mean + new_share * shift
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        normalized = (x.to(self.mean.device).double() - self.mean) / torch.sqrt(self.var + self.eps)
        return normalized.to(torch.promote_types(x.dtype, torch.float32)).to(x.device)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        # Follow a parent module to its device, but never to a narrower dtype.
        return super()._apply(lambda buffer: buffer.to(fn(buffer).device), recurse)
