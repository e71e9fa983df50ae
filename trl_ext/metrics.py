"""Collecting the numbers that a run logs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean

import torch
from torch import Tensor

from .ranks import sum_over_ranks

Noted = defaultdict[str, list[float]]


class Means:
    """Exact means, however the tokens were split over passes and ranks. They stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor, weights: Tensor) -> None:
        """Add `values` under `weights`, which may be a mask. A value of weight 0 may be anything."""
        weighted = (values.detach().float() * weights).where(weights != 0, 0.0)
        self._sums[name] = torch.stack([weighted.sum(), weights.sum()]) + self._sums.get(name, 0.0)

    def pop(self) -> dict[str, float]:
        """The means over all ranks since the last call, for the names that had any weight. Every rank must call it."""
        totals = {name: sum_over_ranks(pair).tolist() for name, pair in self._sums.items()}
        self._sums.clear()
        return {name: total / weight for name, (total, weight) in totals.items() if weight}


class Clock:
    """Charges each moment to the innermost open phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase: str | None = None
        self._since = 0.0

    def phase(self, name: str) -> AbstractContextManager[None]:
        """A phase of a training step. Evaluation runs between steps, and is not charged."""
        return self.running(self._phase and name)

    @contextmanager
    def running(self, name: str | None) -> Iterator[None]:
        outer = self._phase
        self.switch(name)
        try:
            yield
        finally:
            self.switch(outer)

    def switch(self, phase: str | None) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        now = time.perf_counter()
        if self._phase is not None:
            self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now


class Metrics:
    """Values by name, of which the next log entry has the means."""

    def __init__(self) -> None:
        self.noted: Noted = defaultdict(list)
        self.clock = Clock()

    def note(self, name: str, value: Tensor | float) -> None:
        self.noted[name].append(float(value))

    def note_all(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            self.note(name, value)

    def means(self) -> dict[str, float]:
        """These leave out NaN, and are NaN if nothing else was noted."""
        known = {name: [x for x in values if not math.isnan(x)] for name, values in self.noted.items()}
        return {name: fmean(values) if values else math.nan for name, values in known.items()}

    def pop(self) -> dict[str, float]:
        means = self.means()
        self.noted.clear()
        return means

    @contextmanager
    def apart(self) -> Iterator[Noted]:
        """Keep what is noted within the block apart from the rest."""
        outer, self.noted = self.noted, defaultdict(list)
        try:
            yield self.noted
        finally:
            self.noted = outer
