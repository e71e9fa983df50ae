"""A signal or an error ends a run with a checkpoint of its last whole step."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from tqdm import tqdm
from transformers import Trainer, TrainerCallback

from .signals import HeldSignal, held_signals, stop

_ON_EVERY_RANK = "is_on_every_rank"


def on_every_rank(error: Exception) -> Exception:
    """Mark an `error` that all ranks raise at the same point. After any other they could not save together."""
    setattr(error, _ON_EVERY_RANK, True)
    return error


def raise_together(errors: list[Exception]) -> None:
    """If a reward function has left `errors` on any rank, raise on all of them."""
    for rank, texts in enumerate(gather_object([list(map(repr, errors))])):
        if texts:
            failed = RuntimeError(f"A reward function failed on rank {rank}: {texts[0]}")
            raise on_every_rank(errors[0] if errors else failed)


class _LastWholeStep(TrainerCallback):
    """Holds the way back to the end of the last step, except while the optimiser is moving the weights."""

    rewind: Callable[[], None] | None = None

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.rewind = None


class Interruptible(Trainer):
    _held = HeldSignal()
    _last_saved_step: int | None = None
    _last_whole_step = _LastWholeStep()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._last_saved_step, self._last_whole_step = None, _LastWholeStep()
        self.add_callback(self._last_whole_step)
        try:
            with held_signals() as self._held:
                try:
                    return super().train(*args, **kwargs)
                except Exception as error:
                    self._save_after(error)
                    raise
        finally:
            self.remove_callback(self._last_whole_step)
            self._held = HeldSignal()

    def _bookmark(self) -> Callable[[], None]:
        """A function that brings back the present state of all that a step changes before it moves the weights."""
        device = self.accelerator.device
        generators: list[Any] = [(random.setstate, random.getstate()), (np.random.set_state, np.random.get_state())]
        for library in {torch} if device.type == "cpu" else {torch, torch.get_device_module(device)}:
            generators.append((library.set_rng_state, library.get_rng_state()))

        def rewind() -> None:
            for restore, state in generators:
                restore(state)
            self.model.zero_grad()

        return rewind

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._last_whole_step.rewind = self._bookmark()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        number = self._held.number
        if self.accelerator.num_processes > 1:  # a signal may reach one rank alone
            number = int(self.accelerator.gather(torch.tensor(number, device=self.accelerator.device)).max())
        if number:
            self._save_last_step()
            stop(number)

    def _save_after(self, error: Exception) -> None:
        rewind = self._last_whole_step.rewind
        if not rewind or (self.accelerator.num_processes > 1 and not hasattr(error, _ON_EVERY_RANK)):
            return
        try:
            rewind()
            self._save_last_step()
        except Exception as failure:  # the first error is the one to show
            error.add_note(f"Step {self.state.global_step} could not be saved: {failure!r}")

    def _save_last_step(self) -> None:
        if self._last_saved_step != self.state.global_step:
            self._save_checkpoint(self.model_wrapped, None)
            self.callback_handler.on_save(self.args, self.state, self.control)
        self._finish_current_push()
        if self.accelerator.is_main_process:
            tqdm.write(f"Saved step {self.state.global_step}. `resume_from_checkpoint` goes on from it.")
