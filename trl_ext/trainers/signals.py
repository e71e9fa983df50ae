"""Putting off Ctrl-C, SIGTERM and the SIGHUP of a closed terminal until the work is safe."""

import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", signal.SIGTERM)  # Windows has none
_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    _HANG_UP: signal.SIG_DFL,
}


class HeldSignal:
    """The `number` of the signal that is waiting, or 0."""

    number = 0

    def note(self, number: int, frame: object) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        if number == _HANG_UP != signal.SIGTERM:
            _leave_terminal()
        with suppress(OSError):  # `print` may not be called while the progress bar is being written
            os.write(2, b"\nStopping once the work so far is saved. Press Ctrl-C again to stop without that.\n")


@contextmanager
def held_signals() -> Iterator[HeldSignal]:
    """Stop at the end of the block, or on a second Ctrl-C. A signal that has a handler already is left to that."""
    held, is_main_thread = HeldSignal(), threading.current_thread() is threading.main_thread()
    taken = [number for number in _DEFAULTS if is_main_thread and signal.getsignal(number) == _DEFAULTS[number]]
    for number in taken:
        signal.signal(number, held.note)
    try:
        yield held
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
    if held.number:
        stop(held.number)


def stop(number: int) -> None:
    """Raise, so that the program does not go on to use a half-trained model as if it were finished."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _leave_terminal() -> None:
    """A write to a closed terminal, or to a pipe that went with it, would raise in the middle of the save."""
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)
