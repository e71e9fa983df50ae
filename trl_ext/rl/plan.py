"""The arithmetic of rollouts, epochs, updates and micro-batches."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from trl import GRPOConfig

from .rollout import Rollout


@dataclass(frozen=True)
class BatchPlan:
    """Each of so many `epochs` cuts a rollout into `micro_batches`, of which every `accumulation` make an update."""

    micro_batches: int = 1
    accumulation: int = 1
    epochs: int = 1
    ranks: int = 1

    @classmethod
    def of(cls, args: GRPOConfig) -> Self:
        return cls(args.steps_per_generation, args.gradient_accumulation_steps, args.num_iterations, args.world_size)

    @classmethod
    def for_rows(cls, args: GRPOConfig, rows: int) -> Self:
        """For a rollout of any size. Micro-batches are never empty, so at a batch size of 1 some may have two rows."""
        accumulation = min(args.gradient_accumulation_steps, rows)
        updates = min(math.ceil(rows / (args.per_device_train_batch_size * accumulation)), rows // accumulation)
        return cls(updates * accumulation, accumulation, args.num_iterations, args.world_size)

    @property
    def steps(self) -> int:
        """The micro-batches of a rollout, over all its epochs."""
        return self.micro_batches * self.epochs

    @property
    def updates(self) -> int:
        """Those of a rollout. Only in GRPO can one span two rollouts."""
        return self.steps // self.accumulation

    @property
    def is_epoch_one_update(self) -> bool:
        return self.micro_batches == self.accumulation

    @property
    def moves_within_rollout(self) -> bool:
        """Whether the weights can change before a rollout has been used up."""
        return self.accumulation % self.steps != 0

    def rollouts_for(self, updates: int) -> int:
        return math.ceil(updates * self.accumulation / self.steps)

    def per_update(self, tokens: int) -> float:
        """What each rank divides its sums by, so that all of a rollout's `tokens` weigh the same."""
        return max(tokens, 1) * self.accumulation / (self.micro_batches * self.ranks)

    def shuffled(self, rollout: Rollout) -> Rollout:
        """Rows are brought together only where that leaves each in its update."""
        return rollout.shuffled(self.micro_batches // math.gcd(self.micro_batches, self.accumulation))

    def micro_batch(self, rollout: Rollout, index: int) -> Rollout:
        return rollout.take(np.array_split(np.arange(len(rollout)), self.micro_batches)[index].tolist()).trimmed()
