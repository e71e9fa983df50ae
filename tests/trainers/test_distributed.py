"""Two ranks under each engine, started from the example configs, against one process."""

import socket
import sys
from pathlib import Path

import isolation
import pytest
import tiny
import torch
import two_ranks
from torch.testing import assert_close

CONFIGS = Path(__file__).parents[2] / "examples/accelerate_configs"
ON_CPUS = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
pytestmark = pytest.mark.skipif(
    torch.accelerator.is_available() or sys.platform != "linux", reason="runs CPU ranks on Linux"
)


def flags(engine):
    return ["--config_file", CONFIGS / f"{engine}.yaml", "--num_processes", 2, "--mixed_precision", "no"]


def assert_like_one_process():
    first, second = (torch.load(f"rank{rank}.pt") for rank in "01")
    assert first
    assert_close(first, second, atol=0, rtol=0)
    for index, (name, found) in enumerate(first.items()):
        alone = two_ranks.saved(tiny.trained(two_ranks.cases(1)[name]()), f"alone{index}")
        assert_close(found, alone, atol=3e-5, rtol=0, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_two_ranks_save_what_one_process_does_and_resume_exactly(engine):
    if engine.startswith("zero"):
        pytest.importorskip("deepspeed")
    two_ranks.save_models()
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
    launch = [sys.executable, "-m", "accelerate.commands.launch", *meeting]
    isolation.run(*launch, *flags(engine), two_ranks.__file__, engine, **ON_CPUS)
    assert_like_one_process()


@pytest.mark.skipif(not isolation.is_available(), reason="needs network namespaces")
def test_two_machines():
    two_ranks.save_models()
    two_nodes = Path(__file__).parents[1] / "two_nodes.py"
    isolation.run(sys.executable, two_nodes, *flags("multi_node"), two_ranks.__file__, "fsdp2", "separate", **ON_CPUS)
    assert_like_one_process()
