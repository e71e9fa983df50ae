"""Evaluation for PPO and GRPO."""

from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor
from transformers.trainer_utils import has_length

from ..rewards import MetricReward
from ..rewards.text import column
from ..rl.batch import Batch
from .prompts import named_datasets


class Evaluation(trl.GRPOTrainer):
    """Evaluation that leaves training as it was, weighs every completion the same, and keeps what it sampled.

    Attributes:
        eval_samples: The `prompt`, `completion` and `score` of each completion of the last evaluation.
        eval_results: What the `eval_metrics` made of them.
    """

    eval_samples: list[dict[str, Any]]
    _references: list[dict[str, Any]]  # for each sample, the cells that metrics compare with

    def _set_up_metrics(self, metrics: list[Any]) -> None:
        self.eval_samples = []
        self.eval_metrics = [metric if isinstance(metric, MetricReward) else MetricReward(metric) for metric in metrics]
        for dataset in named_datasets(None, self.eval_dataset).values():
            for metric in self.eval_metrics:
                column(next(iter(dataset)), metric.reference_column, metric.__name__)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, *args: Any) -> Tensor:
        rewards = super()._calculate_rewards(inputs, prompts, completions, *args)
        if not self.model.training:
            wanted = {metric.reference_column for metric in self.eval_metrics}
            self._references += gather_object([{name: cells.get(name) for name in wanted} for cells in inputs])
            rows = zip(gather_object(prompts), gather_object(completions), self._scores.tolist(), strict=True)
            self.eval_samples += [dict(zip(("prompt", "completion", "score"), row, strict=True)) for row in rows]
        return rewards

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self.eval_samples, self._references = [], []
        # `log_completions` shows these, and would mix in the last rollout.
        for shown in self._logs.values():
            shown.clear()
        device = self.accelerator.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.args.seed + self.accelerator.process_index)
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if has_length(dataloader.dataset):  # the last batch was filled up for several processes
            del self.eval_samples[len(dataloader.dataset) * self.num_generations_eval :]
        self.eval_results = {name: x for metric in self.eval_metrics for name, x in self._results(metric).items()}
        output.metrics.update({f"{metric_key_prefix}_{name}": x for name, x in self.eval_results.items()})
        return output

    def _results(self, metric: MetricReward) -> dict[str, float]:
        rows = zip(self.eval_samples, self._references, strict=False)
        pairs = [(sample["completion"], cells[metric.reference_column]) for sample, cells in rows]
        if not (pairs := [pair for pair in pairs if pair[1] is not None]):
            raise ValueError(f"No row of the evaluation dataset has a `{metric.reference_column}`.")
        results = metric.results(*map(list, zip(*pairs, strict=True)))
        # Several metrics call their result just "score".
        return {metric.metric.name if name == "score" else name: value for name, value in results.items()}

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        was_training = self.model.training
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self.model.train(was_training)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        metrics = self._metrics["eval"]
        logged = {name: len(values) for name, values in metrics.items()}
        with torch.no_grad():
            loss = self._eval_loss(model, self._prepare_inputs(inputs))
        # TRL averages what is logged, in which a short last batch would count as a full one.
        for name, values in metrics.items():
            if new := values[logged.get(name, 0) :]:
                values[-len(new) :] = [sum(new) / len(new)] * len(inputs)
        return loss.detach(), None, None

    def _eval_loss(self, model: Any, batch: Batch) -> Tensor:
        return self.compute_loss(model, batch)
