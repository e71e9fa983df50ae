"""The learner's side of the producers: rollouts are ordered ahead of time, and taken in order."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np
import ray
from torch import Tensor

from ..trainers.given import Sample
from .ray_producer import SETTINGS, Order, Producer, as_bytes

_RETRIES = 3  # of an order whose producer died


def start_ray() -> None:
    """Join the cluster that the environment names, or start one here, unless the user has done so."""
    if not ray.is_initialized():
        ray.init(include_dashboard=False)


@dataclass
class Rollout:
    rows: list[dict[str, Any]]
    samples: list[Sample]
    metrics: dict[str, float]


class RolloutQueue:
    """Holds at most `max_staleness` + 1 rollouts, made or being made. It lives on rank 0, and its producers with it."""

    def __init__(self, args: Any, skeleton: Any, weights: list[Tensor], arguments: dict[str, Any]) -> None:
        start_ray()
        resources = {"num_cpus": 1, "num_gpus": int(not args.use_cpu)} | (args.ray_producer_resources or {})
        actor = ray.remote(Producer).options(
            max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="DEFAULT", **resources
        )
        # A restarted producer is built from these again.
        self._start = [
            ray.put(x) for x in (skeleton, weights, {name: getattr(args, name) for name in SETTINGS}, arguments)
        ]
        self._producers: list[Any] = [actor.remote(*self._start) for _ in range(args.ray_producers)]
        # Rollouts that are under way together go to different producers, so that neither waits for the other's rewards.
        teams = min(args.max_staleness + 1, args.ray_producers)
        self._teams = cycle([self._producers[first::teams] for first in range(teams)])
        self._group_size = args.num_generations
        self._ordered: deque[tuple[list[dict[str, Any]], list[Any]]] = deque()

    def order(self, orders: list[Order], trained_weights: list[Tensor]) -> None:
        """Deal out each order's groups among the producers of the next team."""
        weights = ray.put(as_bytes(trained_weights))
        for order in orders:
            team = next(self._teams)
            groups = np.arange(len(order.rows)).reshape(-1, self._group_size)
            shares = [share.flatten().tolist() for share in np.array_split(groups, len(team))]
            deliveries = []
            for index, (producer, share) in enumerate(zip(team, shares, strict=True)):
                rows, is_demo = [order.rows[row] for row in share], [order.is_demo[row] for row in share]
                seed = int(np.random.SeedSequence([order.seed, index]).generate_state(1)[0])
                deliveries.append(
                    producer.produce.remote(replace(order, rows=rows, is_demo=is_demo, seed=seed), weights)
                )
            self._ordered.append((order.rows, deliveries))

    def take(self, version: int) -> Rollout:
        """The oldest rollout, for a learner whose weights have this `version`."""
        ready = sum(not ray.wait(parts, num_returns=len(parts), timeout=0)[1] for _, parts in self._ordered)
        (rows, parts), start = self._ordered.popleft(), time.perf_counter()
        deliveries = ray.get(parts)
        logged = defaultdict(list)
        for delivery in deliveries:
            for name, value in (delivery.metrics | {"ray/staleness": version - delivery.version}).items():
                logged[name].append(value)
        metrics = {name: fmean(values) for name, values in logged.items()}
        metrics |= {"ray/queue_depth": ready, "ray/learner_idle": time.perf_counter() - start}
        return Rollout(rows, [sample for delivery in deliveries for sample in delivery.samples], metrics)

    def close(self) -> None:
        for producer in self._producers:
            ray.kill(producer)
