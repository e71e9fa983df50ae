"""Collecting the numbers that a run logs."""

import math
from types import SimpleNamespace

import pytest
import torch

from trl_ext.metrics import Clock, Means, Metrics


def test_a_mean_counts_each_token_once_however_they_are_split():
    means = Means()
    means.add("x", torch.tensor([1.0, 2.0, math.nan]), torch.tensor([True, True, False]))
    means.add("x", torch.tensor([9.0]), torch.tensor([True]))
    means.add("weightless", torch.ones(1), torch.zeros(1))
    assert means.pop() == {"x": 4} and means.pop() == {}


def test_noted_means_leave_out_nan_and_what_was_kept_apart():
    metrics = Metrics()
    metrics.note_all({"x": 1, "unknown": math.nan})
    with metrics.apart():
        metrics.note("x", 100)
        assert metrics.means() == {"x": 100}
    metrics.note("x", math.nan)
    metrics.note("x", torch.tensor(2))
    assert metrics.pop() == pytest.approx({"x": 1.5, "unknown": math.nan}, nan_ok=True) and metrics.pop() == {}


def test_each_moment_of_a_step_is_charged_to_the_innermost_phase(monkeypatch):
    now = SimpleNamespace(seconds=0, perf_counter=lambda: now.seconds)
    monkeypatch.setattr("trl_ext.metrics.time", now)
    clock = Clock()
    with clock.running("update"):
        now.seconds += 1
        with clock.phase("scoring"):
            now.seconds += 2
        now.seconds += 4
    with clock.phase("scoring"):  # between steps, as in an evaluation
        now.seconds += 8
    assert clock.seconds == {"update": 5, "scoring": 2}
