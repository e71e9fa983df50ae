"""A signal or an error ends a run with a checkpoint of its last whole step."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from accelerate.utils import gather
from transformers import TrainerCallback

from ..ranks import is_on_every_rank
from ..stateful import Stateful
from .signals import HeldSignal, held_signals, stop


class Interrupts(TrainerCallback):
    """Holds the way back to the end of the last step, except while the optimiser is moving the weights."""

    def __init__(self, parts: list[Stateful], device: torch.device, save: Callable[[], None]) -> None:
        self._parts, self._device, self._save = parts, device, save
        self._signal = HeldSignal()
        self._way_back: list[Callable[[], object]] = []

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around a whole run."""
        self._way_back = []
        try:
            with held_signals() as self._signal:
                try:
                    yield
                except Exception as error:
                    self._save_after(error)
                    raise
        finally:
            self._signal, self._way_back = HeldSignal(), []

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around logging, evaluating and saving."""
        self._way_back = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        for library in {torch} if self._device.type == "cpu" else {torch, torch.get_device_module(self._device)}:
            self._way_back.append(partial(library.set_rng_state, library.get_rng_state()))
        self._way_back += [part.bookmark() for part in self._parts]
        yield
        # A signal may reach one rank alone.
        if number := int(gather(torch.tensor(self._signal.number, device=self._device)).max()):
            self._save()
            stop(number)

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._way_back = []

    def _save_after(self, error: Exception) -> None:
        if self._way_back and is_on_every_rank(error):
            try:
                for rewind in self._way_back:
                    rewind()
                self._save()
            except Exception as failure:  # the first error is the one to show
                error.add_note(f"The last step could not be saved: {failure!r}")
