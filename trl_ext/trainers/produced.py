"""With `ray_producers`, other processes sample and reward the rollouts while this one learns."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from itertools import count, islice
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from torch import Tensor

from ..models.sharding import plain_weights, whole
from ..overrides import replaced
from ..rl.batch import Batch
from .demonstrations import has_demonstration
from .scores import Scores


class ProducedRollouts(Scores):
    """Rollout k is sampled by weights that have learnt from at least k - `max_staleness` rollouts."""

    producer_arguments: dict[str, Any]  # of the trainer that each producer builds
    _queue: Any = None
    _next_order: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._queue:
                self._queue.close()
            self._queue = self._next_order = None

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        if not (self.args.ray_producers and self.model.training) or self._given:
            return super()._generate_and_score_completions(inputs)
        with self.clock.phase("waiting"):
            self._order_ahead()
            (rollout,) = broadcast_object_list([self._queue and self._queue.take(self.rollouts_made)])
        for name, value in rollout.metrics.items():
            self._record(name, value)
        with self._giving(self._own_rows(rollout.samples)):
            return super()._generate_and_score_completions(self._own_rows(rollout.rows))

    def _order_ahead(self) -> None:
        """Order every rollout that the present weights may sample. All ranks help to gather those."""
        args, version = self.args, self.rollouts_made
        if self._next_order is None:
            self._start_producers()
        steps_left = (self.state.max_steps - self.state.global_step) * args.gradient_accumulation_steps
        rollouts_left = -(-steps_left // (args.steps_per_generation * self.num_iterations))
        wanted = range(self._next_order or version, version + min(args.max_staleness + 1, rollouts_left))
        self._next_order = max(wanted.stop, wanted.start)
        weights = self._weights(trained_only=True) if wanted else []
        if self._queue and wanted:
            self._queue.order([self._order(index, version) for index in wanted], weights)

    def _start_producers(self) -> None:
        weights, arguments = self._weights(trained_only=False), self.producer_arguments
        self._upcoming = islice(self._rollout_rows(), self.rollouts_made, None)
        if self.environment_factories:  # TRL looks at the columns
            arguments = arguments | {"train_dataset": Dataset.from_list([next(iter(self.train_dataset))])}
        if self.accelerator.is_main_process:
            queue = import_module("..remote.ray_queue", __package__).RolloutQueue
            self._queue = queue(
                self.args, self.skeleton, weights, arguments | {"processing_class": self.processing_class}
            )

    def _order(self, index: int, version: int) -> Any:
        rows = [dict(row) for row in next(self._upcoming)()]
        return import_module("..remote.ray_producer", __package__).Order(
            rows,
            self._choose_demonstrations(list(map(has_demonstration, rows)), index),
            seed=self.args.seed << 32 | index,
            version=version,
            is_stale=index > version,
            state=replace(self.state, log_history=[], stateful_callbacks={}),
        )

    def _weights(self, trained_only: bool) -> list[Tensor]:
        chosen = (weight for weight in plain_weights(self.model) if weight.requires_grad or not trained_only)
        return [full.cpu() for full in map(whole, chosen) if self.accelerator.is_main_process]

    def _rollout_rows(self) -> Iterator[Any]:
        """For each rollout from the first, a function that reads its rows, in the order that local training takes."""
        dataset, size = self.train_dataset, self.args.generation_batch_size
        if isinstance(dataset, IterableDataset):
            stream = (row for row in self._endless(dataset) for _ in range(self.num_generations))
            while rows := list(islice(stream, size)):
                yield rows.copy
        with replaced(self, num_iterations=1), replaced(self.args, steps_per_generation=1):
            sampler = self._get_train_sampler()
        for epoch in count():
            sampler.set_epoch(epoch)
            indices = iter(sampler)
            while chosen := list(islice(indices, size)):
                yield lambda chosen=chosen: [dataset[index] for index in chosen]
