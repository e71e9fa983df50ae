"""Comparing formulas with math-verify, in a process of its own.

A short formula can keep SymPy busy for ever. math-verify's time limit is a signal, which only a main thread receives,
whereas a process can be ended whichever thread asked. That process runs this file, so it imports nothing of ours.
"""

import faulthandler
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

SECONDS_TO_CHECK = 5
_lock = threading.Lock()
_checkers: dict[int, Any] = {}  # by the id of the process that started each, since a fork must not share its pipes


@lru_cache(maxsize=4096)
def equal_formulas(answer: str, reference: str) -> bool:
    """Whether math-verify finds the two equal within the time limit."""
    with _lock:
        checker = _checkers.pop(os.getpid(), None)
        if checker is None or checker.poll() is not None:
            checker = _start()
        verdict = ""
        try:
            print(json.dumps([answer, reference]), file=checker.stdin, flush=True)
            verdict = checker.stdout.readline()
        finally:
            if verdict:
                _checkers[os.getpid()] = checker
            else:  # it ran out of time, or we were interrupted and its late verdict would go to the next question
                checker.kill()
                checker.communicate()
        return verdict.strip() == "True"


def _start() -> Any:
    # In a session of its own it outlives Ctrl-C, after which a trainer finishes its step. It ends with its input.
    checker: Any = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    if checker.stdout.readline().strip() != "ready":
        checker.kill()
        checker.communicate()
        raise RuntimeError("math-verify did not start. It comes with `pip install 'trl-ext[math]'`.")
    return checker


def _equal(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # Each is read whole, so that listing several does not count as giving the right one. `2m` has no unit to drop.
    reading = LatexNormalizationConfig(basic_latex=True, malformed_operators=True, boxed="all", units=False, nits=True)
    config = [LatexExtractionConfig(normalization_config=reading)]
    expected, given = (parse(rf"\boxed{{{text}}}", config, parsing_timeout=None) for text in (reference, answer))
    if not verify(expected, given, timeout_seconds=None):
        return False
    # To math-verify, all numbers close to 0 are equal.
    with suppress(TypeError, AttributeError):  # they are not numbers
        first, second = (abs(parsed[0].doit().evalf()) for parsed in (expected, given))
        return not abs(first - second) > 1e-5 * first
    return True


def _serve() -> None:
    logging.disable()
    verdicts, sys.stdout = sys.stdout, sys.stderr
    _equal("x + 1", "1 + x")  # the imports do not count against the limit
    print("ready", file=verdicts, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # This watchdog ends the process even while C code holds the interpreter.
            faulthandler.dump_traceback_later(SECONDS_TO_CHECK, exit=True, file=nowhere)
            print(_equal(*json.loads(line)), file=verdicts, flush=True)
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
