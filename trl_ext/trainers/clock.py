"""Where the time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import TrainerCallback


class PhaseClock(TrainerCallback):
    """Charges each moment of a training step to one phase: the innermost open one, or else "update"."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase: str | None = None
        self._since = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._switch("update")

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._switch(None)

    def phase(self, name: str) -> AbstractContextManager[None]:
        # Evaluation runs between steps, and is not charged.
        return self.running(self._phase and name)

    @contextmanager
    def running(self, name: str | None) -> Iterator[None]:
        outer = self._phase
        self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, phase: str | None) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        now = time.perf_counter()
        if self._phase is not None:
            self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
