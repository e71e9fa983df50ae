"""A metric of the `evaluate` library, as a reward or for evaluation."""

from numbers import Real
from typing import Any

from .text import column, is_chat, text_of


class MetricReward:
    """Scores each completion against a reference column with an `evaluate` metric.

    Args:
        metric: A loaded metric, or a name or local path for `evaluate.load`, which runs that metric's code.
        key: Which of the metric's results is the reward. By default its only number, or the one named as it is.
        reference_column: Holds the references. A row whose cell is `None` is not judged.
        compute_kwargs: Passed to the metric's `compute`.
    """

    def __init__(
        self, metric: Any, key: str | None = None, reference_column: str = "reference", **compute_kwargs: Any
    ) -> None:
        import evaluate  # takes a second, which a run without metrics need not spend

        self.metric = evaluate.load(metric, keep_in_memory=True) if isinstance(metric, str) else metric
        self.key, self.reference_column, self.compute_kwargs = key, reference_column, compute_kwargs
        self.__name__ = key or self.metric.name

    def results(self, completions: list[Any], references: list[Any]) -> dict[str, float]:
        """The metric's numbers for these completions together. Results for each row are averaged."""
        predictions = [text_of(completion).strip() for completion in completions]
        references = [text_of(cell) if is_chat(cell) else cell for cell in references]
        found = {}
        for name, value in self.metric.compute(
            predictions=predictions, references=references, **self.compute_kwargs
        ).items():
            values = value if isinstance(value, list) and len(value) == len(predictions) else [value]
            if all(isinstance(number, Real) for number in values):
                found[name] = float(sum(values) / len(values))
        return found

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        references = column(columns, self.reference_column, self.__name__)
        return [self._reward(*pair) for pair in zip(completions, references, strict=True)]

    def _reward(self, completion: Any, reference: Any) -> float | None:
        if reference is None:
            return None
        try:
            results = self.results([completion], [reference])
        except ZeroDivisionError:  # BLEU divides by the length
            if text_of(completion).strip():
                raise
            return 0.0
        key = self.key or (next(iter(results)) if len(results) == 1 else self.metric.name)
        if key not in results:
            raise ValueError(f"The metric `{self.metric.name}` gives {list(results)}. Name one of them as `key`.")
        return results[key]
