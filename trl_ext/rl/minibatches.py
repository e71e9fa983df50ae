"""The rollout in hand, and how far the updates have got through it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..stateful import Plain, Stateful
from .plan import BatchPlan
from .rollout import Rollout


class Minibatches(Stateful):
    """
    Attributes:
        step: The number of micro-batches that have been handed out.
        rollouts: The number of rollouts that have been sampled.
    """

    def __init__(self, plan: BatchPlan, reshuffles: bool) -> None:
        self.reshuffles = reshuffles
        self.start(plan)

    def start(self, plan: BatchPlan, step: int = 0, rollouts: int = 0) -> None:
        """Drop any rollout in hand."""
        self.plan, self.step, self.rollouts = plan, step, rollouts
        self._rollout: Rollout | None = None

    @property
    def is_in_first_update(self) -> bool:
        """Whether the present micro-batch meets the weights that sampled it."""
        return self.step % self.plan.steps < self.plan.accumulation

    @property
    def is_empty(self) -> bool:
        return self._rollout is None

    def hold(self, rollout: Rollout) -> None:
        self._rollout = self.plan.shuffled(rollout)

    def current(self) -> Rollout:
        """The present micro-batch."""
        assert self._rollout is not None
        epoch, index = divmod(self.step % self.plan.steps, self.plan.micro_batches)
        if self.reshuffles and epoch > 0 and index == 0:
            self._rollout = self.plan.shuffled(self._rollout)
        return self.plan.micro_batch(self._rollout, index)

    def advance(self) -> None:
        self.step += 1
        if self.step % self.plan.steps == 0:
            self._rollout = None

    def keep_as_old(self, part: Rollout, logps: Tensor) -> None:
        """Make `logps` the old log-probs of the rows of `part`, for their later epochs."""
        assert self._rollout is not None
        old = torch.zeros_like(self._rollout.rewards) if self._rollout.old_logps is None else self._rollout.old_logps
        old[self._rollout.row.argsort()[part.row], : part.width] = logps.detach()
        self._rollout = replace(self._rollout, old_logps=old)

    def state(self) -> Plain:
        return {"micro_batches": self.step, "rollouts": self.rollouts}

    def restore(self, state: Plain) -> None:
        accumulation = self.plan.accumulation
        self.step = state["micro_batches"] * accumulation // state.get("gradient_accumulation_steps", accumulation)
        samples_again = self.step % self.plan.steps != 0 and self._rollout is None
        begun = self.plan.rollouts_for(self.step // accumulation)
        self.rollouts = state.get("rollouts", begun) - samples_again

    def save(self, folder: Path) -> None:
        """With the rollout in hand, a run resumes exactly between any two updates. One with images is sampled again."""
        if self._rollout is not None and self._rollout.images is None:
            tensors = {name: torch.as_tensor(x).contiguous() for name, x in self._rollout.to_dict().items()}
            save_file(tensors, _file(folder))

    def load(self, folder: Path) -> None:
        if all(gather_object([_file(folder).exists()])):  # or all ranks sample again
            self._rollout = Rollout.from_dict(send_to_device(load_file(_file(folder)), PartialState().device))

    def bookmark(self) -> Callable[[], None]:
        return partial(vars(self).update, dict(vars(self)))


def _file(folder: Path) -> Path:
    state = PartialState()
    return folder / f"rollout_{state.process_index}_of_{state.num_processes}.safetensors"
