"""Running a trainer on Ray Train's workers, which are started again if one dies."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ..rl.ray_source import start_ray
from ..trainers.manifest import MANIFEST


def train_on_ray(
    train: Callable[[str | None], object], output_dir: str, learners: int = 1, max_failures: int = 3
) -> None:
    """Call `train(checkpoint)` on each of `learners` workers, with a GPU each if the cluster has any.

    Args:
        train: Builds a config and a trainer, and trains. It is given `None`, or after a failure the newest checkpoint
            that this call has written.
        output_dir: The config's `output_dir`. Every machine must see it, and the working directory, at the same path.
    """
    start_ray()
    start, output = Path.cwd(), Path(output_dir).resolve()
    scratch = output / "_ray" / uuid.uuid4().hex
    earlier, refusal = _checkpoints(output), scratch / "refusal.txt"

    def learn() -> None:
        if refusal.exists():
            return
        os.chdir(start)
        newest = max(_checkpoints(output) - earlier, default=None)
        try:
            train(newest and newest[1])
        except (ValueError, FileNotFoundError) as error:  # bad input, which another try would not mend
            refusal.write_text(str(error), encoding="utf-8")
            raise

    TorchTrainer(
        learn,
        scaling_config=ScalingConfig(num_workers=learners, use_gpu="GPU" in ray.cluster_resources()),
        run_config=RunConfig(scratch.name, str(scratch.parent), failure_config=FailureConfig(max_failures)),
    ).fit()
    if refusal.exists():
        raise ValueError(refusal.read_text(encoding="utf-8"))
    shutil.rmtree(scratch)


def _checkpoints(output: Path) -> set[tuple[int, str]]:
    return {(path.stat().st_mtime_ns, str(path.parent)) for path in output.glob(f"checkpoint-*/{MANIFEST}")}
