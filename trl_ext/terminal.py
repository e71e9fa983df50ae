"""What we write to a terminal: users' text as text, and a refusal as one line."""

import io
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Control characters but for tab and newline, and those that reverse the direction of writing.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(value: Any) -> Any:
    """Text, or lists and dicts of it, with each character that a terminal would act on spelled out."""
    if isinstance(value, str):
        return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], value)
    if isinstance(value, dict):
        return {inert(key): inert(item) for key, item in value.items()}
    return [inert(item) for item in value] if isinstance(value, list) else value


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Our messages and TRL's say what to do. What a reward function or another library raises keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a character that its encoding lacks must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if isinstance(error, ValueError | OSError | FloatingPointError) and package in ("trl_ext", "trl"):
            sys.exit("trl-ext: " + inert(re.sub(r"\s*\n\s*", " ", str(error).strip())))
        sys.excepthook = _print_inert_traceback
        raise


@contextmanager
def refusing(*kinds: type[Exception], about: str = "") -> Iterator[None]:
    """Within the block, a library's errors of these `kinds` mean bad input, and count as our own."""
    try:
        yield
    except kinds as error:
        raise ValueError(f"{about}: {error}" if about else str(error)) from error


def _print_inert_traceback(*error: Any) -> None:
    print(inert("".join(traceback.format_exception(*error))), end="", file=sys.stderr)
