"""The threads of a lone process under `accelerate launch`."""

import pytest
import torch

from trl_ext import hardware


@pytest.mark.parametrize(
    ("use_cpu", "threads", "expected"), [("False", 1, [6]), ("False", 2, []), ("True", 1, []), (None, 1, [])]
)
def test_only_the_launchers_one_thread_for_a_gpu_is_undone(use_cpu, threads, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(hardware.os, "environ", {"ACCELERATE_USE_CPU": use_cpu} if use_cpu else {})
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    hardware.use_all_cores()
    assert asked == expected
