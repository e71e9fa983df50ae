"""Ctrl-C and SIGTERM end a run at the next step, with a checkpoint."""

import os
import signal
import threading
from typing import Any

import torch
from transformers import Trainer


class Interruptible(Trainer):
    """A second Ctrl-C stops at once. A signal for which the program has a handler of its own is left to that."""

    _signal = 0
    _last_saved_step: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        defaults: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        is_main_thread = threading.current_thread() is threading.main_thread()
        taken = [number for number in defaults if is_main_thread and signal.getsignal(number) == defaults[number]]
        self._signal, self._last_saved_step = 0, None
        for number in taken:
            signal.signal(number, self._note_signal)
        try:
            output = super().train(*args, **kwargs)
        finally:
            for number in taken:
                signal.signal(number, defaults[number])
        if self._signal:
            _stop(self._signal)
        return output

    def _note_signal(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        # `print` may not be called while the progress bar is being written.
        os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop without one.\n")

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        number = self._signal
        if self.accelerator.num_processes > 1:  # a signal may reach one rank alone
            number = int(self.accelerator.gather(torch.tensor(number, device=self.accelerator.device)).max())
        if number:
            if self._last_saved_step != self.state.global_step:
                self._save_checkpoint(model, trial)
                self.callback_handler.on_save(self.args, self.state, self.control)
            self._finish_current_push()
            self.accelerator.print(f"Saved step {self.state.global_step}. `resume_from_checkpoint` goes on from it.")
            _stop(number)


def _stop(number: int) -> None:
    """Raise, so that the program does not go on to use a half-trained model as if it were finished."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
