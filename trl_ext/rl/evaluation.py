"""What an evaluation of PPO or GRPO sampled, and the figures that come of it."""

from collections.abc import Iterable

from accelerate.utils import gather, gather_object
from torch import Tensor

from ..data.cells import Row, Rows
from ..metrics import Metrics
from ..rewards import MetricReward
from ..rewards.text import column
from .rollout import Sample


class Evaluation:
    """
    Attributes:
        samples: The `prompt`, `completion` and `score` of each completion of the last evaluation.
        results: What the metrics of the `evaluate` library made of them.
    """

    def __init__(self, metrics: Iterable[object], datasets: Iterable[Rows]) -> None:
        self.metrics = [metric if isinstance(metric, MetricReward) else MetricReward(metric) for metric in metrics]
        for dataset in datasets:
            for metric in self.metrics:
                column(next(iter(dataset)), metric.reference_column, metric.__name__)
        self.results: dict[str, float] = {}
        self.begin()

    def begin(self) -> None:
        self.samples: list[Row] = []
        self._references: list[Row] = []  # for each sample, the cells that metrics compare with
        self._figures = Metrics()

    def add(self, rows: list[Row], samples: list[Sample], scores: Tensor, figures: dict[str, float]) -> None:
        """Count a batch. Its `figures` weigh as much as it has rows, so that a short last one counts for less."""
        wanted = {metric.reference_column for metric in self.metrics}
        self._references += gather_object([{name: row.get(name) for name in wanted} for row in rows])
        texts = gather_object([{"prompt": sample.prompt, "completion": sample.completion} for sample in samples])
        self.samples += [text | {"score": score} for text, score in zip(texts, gather(scores).tolist(), strict=True)]
        for name, value in figures.items():
            self._figures.noted[name] += [value] * len(rows)

    def finish(self, count: int | None) -> dict[str, float]:
        """All the figures. Samples beyond `count` only filled up the last batch for several processes."""
        self.samples = self.samples[:count]
        self.results = {name: x for metric in self.metrics for name, x in self._results(metric).items()}
        return self.results | self._figures.pop()

    def _results(self, metric: MetricReward) -> dict[str, float]:
        rows = zip(self.samples, self._references, strict=False)
        pairs = [(sample["completion"], cells[metric.reference_column]) for sample, cells in rows]
        if not (pairs := [pair for pair in pairs if pair[1] is not None]):
            raise ValueError(f"No row of the evaluation dataset has a `{metric.reference_column}`.")
        results = metric.results(*map(list, zip(*pairs, strict=True)))
        # Several metrics call their result just "score".
        return {metric.metric.name if name == "score" else name: value for name, value in results.items()}
