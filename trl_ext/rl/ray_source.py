"""With `ray_producers`, other processes sample and reward the rollouts while this one learns."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from typing import TYPE_CHECKING

import numpy as np
import ray
import torch
from accelerate.utils import broadcast_object_list
from datasets import IterableDataset
from torch import Tensor, nn
from transformers import TrainerState, set_seed
from trl.trainer.utils import RepeatSampler

from ..data.cells import Row, Rows
from ..data.prompts import endless
from ..metrics import Metrics
from ..models.sharding import plain_weights, whole
from ..ranks import own_rows
from .plan import BatchPlan
from .rollout import Sample
from .sources import Demonstrations, Given, Source

if TYPE_CHECKING:
    from ..trainers.online_config import OnlineConfig

_RETRIES = 3  # of an order whose producer died
Delivery = tuple[list[Sample], dict[str, float]]  # with its metrics
# From rows, their demonstrations, the learner's state, and whether the samples need their log-probs.
Produce = Callable[[list[Row], Given, TrainerState, bool], Delivery]


def start_ray() -> None:
    """Join the cluster that the environment names, or start one here, unless the user has done so."""
    if not ray.is_initialized():
        ray.init(include_dashboard=False)


@dataclass
class Order:
    """Part of a rollout to make. An order that a dead producer dropped is given again as it is."""

    rows: list[Row]
    given: Given
    seed: int
    version: int  # of the weights: the number of rollouts that they have learnt from
    is_stale: bool  # whether the learner will have moved on by the time it uses the samples
    state: TrainerState  # for reward functions


class Producer:
    """A Ray actor with a copy of the policy, around which `build` makes what samples from it."""

    def __init__(self, skeleton: nn.Module, weights: list[Tensor], build: Callable[[nn.Module], Produce]) -> None:
        for empty, weight in zip(plain_weights(skeleton), weights, strict=True):
            empty.data = weight.clone()
        self._policy, self._produce = skeleton, build(skeleton)
        self._version, self._idle_since = -1, time.perf_counter()

    def produce(self, order: Order, trained_weights: list[np.ndarray]) -> Delivery:
        idle = time.perf_counter() - self._idle_since
        if order.version != self._version:
            trained = (weight for weight in plain_weights(self._policy) if weight.requires_grad)
            for weight, new in zip(trained, trained_weights, strict=True):
                weight.data.copy_(torch.tensor(new).view(weight.dtype).view_as(weight))
            self._version = order.version
        set_seed(order.seed)
        samples, metrics = self._produce(order.rows, order.given, order.state, order.is_stale)
        self._idle_since = time.perf_counter()
        return samples, metrics | {"ray/producer_idle": idle}


class RolloutQueue:
    """Holds at most `max_staleness` + 1 rollouts, made or being made. It lives on rank 0, and its producers with it."""

    def __init__(self, args: "OnlineConfig", *producer_arguments: object) -> None:
        start_ray()
        resources = {"num_cpus": 1, "num_gpus": int(not args.use_cpu), **dict(args.ray_producer_resources or {})}  # type: ignore[arg-type]
        actor = ray.remote(Producer).options(
            max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="DEFAULT", **resources
        )
        self._start = list(map(ray.put, producer_arguments))  # a restarted producer is built from these again
        self._producers: list = [actor.remote(*self._start) for _ in range(args.ray_producers)]
        # Rollouts that are under way together go to different producers, so that neither waits for the other's rewards.
        teams = min(args.max_staleness + 1, args.ray_producers)
        self._teams = cycle([self._producers[first::teams] for first in range(teams)])
        self._group_size = args.num_generations
        self._ordered: deque[tuple[int, list[ray.ObjectRef]]] = deque()

    def order(self, orders: list[Order], trained_weights: list[Tensor]) -> None:
        """Deal out each order's groups among the producers of the next team."""
        # Ray shares arrays between processes without a copy, where it would pickle tensors.
        weights = ray.put([weight.contiguous().flatten().view(torch.uint8).numpy() for weight in trained_weights])
        for order in orders:
            team, deliveries = next(self._teams), []
            groups = np.arange(len(order.rows)).reshape(-1, self._group_size)
            for index, share in enumerate(np.array_split(groups, len(team))):
                rows = slice(share.min(), share.max() + 1)
                seed = int(np.random.SeedSequence([order.seed, index]).generate_state(1)[0])
                part = replace(order, rows=order.rows[rows], given=order.given[rows], seed=seed)
                deliveries.append(team[index].produce.remote(part, weights))
            self._ordered.append((order.version, deliveries))

    def take(self, version: int) -> Delivery:
        """The oldest rollout, for a learner whose weights have this `version`."""
        ready = sum(not ray.wait(parts, num_returns=len(parts), timeout=0)[1] for _, parts in self._ordered)
        (sampled_by, parts), start = self._ordered.popleft(), time.perf_counter()
        samples, metrics = [], Metrics()
        for some, figures in ray.get(parts):
            samples += some
            metrics.note_all(figures)
        waiting = {"ray/queue_depth": ready, "ray/learner_idle": time.perf_counter() - start}
        return samples, metrics.pop() | waiting | {"ray/staleness": version - sampled_by}

    def close(self) -> None:
        for producer in self._producers:
            ray.kill(producer)


@dataclass
class RaySource(Source):
    """Rollout k is sampled by weights that have learnt from at least k - `max_staleness` rollouts."""

    policy: nn.Module
    skeleton: nn.Module
    build: Callable[[nn.Module], Produce]
    args: "OnlineConfig"
    demonstrations: Demonstrations
    metrics: Metrics
    dataset: Callable[[], Rows]
    state: Callable[[], TrainerState]
    _queue: RolloutQueue | None = None
    _next_order: int | None = None

    def sample(self, rows: list[Row], index: int) -> list[Sample]:
        """The `rows` were read ahead of time, and are not needed now."""
        with self.metrics.clock.phase("waiting"):
            self._order_ahead(index)
            ((samples, figures),) = broadcast_object_list([self._queue and self._queue.take(index)])
        self.metrics.note_all(figures)
        return own_rows(samples)

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._queue = self._next_order = None

    def _order_ahead(self, version: int) -> None:
        """Order every rollout that the present weights may sample. All ranks help to gather those."""
        args, state = self.args, replace(self.state(), log_history=[], stateful_callbacks={})
        if self._next_order is None:
            self._upcoming = islice(_rollout_rows(self.dataset(), args), version, None)
            weights = self._weights(trained_only=False)
            self._queue = RolloutQueue(args, self.skeleton, weights, self.build) if args.process_index == 0 else None
        rollouts_left = BatchPlan.of(args).rollouts_for(state.max_steps - state.global_step)
        wanted = range(self._next_order or version, version + min(args.max_staleness + 1, rollouts_left))
        self._next_order = max(wanted.stop, wanted.start)
        weights = self._weights(trained_only=True) if wanted else []
        if self._queue and wanted:
            self._queue.order([self._order(index, version, state) for index in wanted], weights)

    def _order(self, index: int, version: int, state: TrainerState) -> Order:
        rows = [dict(row) for row in next(self._upcoming)()]
        given = self.demonstrations.given(rows, index)
        return Order(rows, given, self.args.seed << 32 | index, version, is_stale=index > version, state=state)

    def _weights(self, trained_only: bool) -> list[Tensor]:
        chosen = (weight for weight in plain_weights(self.policy) if weight.requires_grad or not trained_only)
        return [full.cpu() for full in map(whole, chosen) if self.args.process_index == 0]


def _rollout_rows(dataset: Rows, args: "OnlineConfig") -> Iterator[Callable[[], list[Row]]]:
    """For each rollout from the first, a function that reads its rows, in the order that local training takes."""
    size, group = args.generation_batch_size, args.num_generations
    if isinstance(dataset, IterableDataset):
        stream = (row for row in endless(dataset, args.shuffle_dataset, args.seed) for _ in range(group))
        while rows := list(islice(stream, size)):
            yield rows.copy
    sampler = RepeatSampler(dataset, group, size // group, shuffle=args.shuffle_dataset, seed=args.seed)
    for epoch in count():
        sampler.set_epoch(epoch)
        indices = iter(sampler)
        while chosen := list(islice(indices, size)):
            yield lambda chosen=chosen: [dataset[index] for index in chosen]  # type: ignore[misc]
