"""Evaluation for PPO and GRPO."""

from typing import Any

import torch
import trl
from torch import Tensor

from ..rollout.batch import Batch


class Evaluation(trl.GRPOTrainer):
    """Evaluation that leaves training as it was, weighs every completion the same, and keeps what it sampled.

    Attributes:
        eval_samples: The `prompt`, `completion` and `score` of each completion of the last evaluation.
    """

    eval_samples: list[dict[str, Any]]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.eval_samples = []
        # `log_completions` shows these, and would mix in the last rollout.
        for column in self._logs.values():
            column.clear()
        device = self.accelerator.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.args.seed + self.accelerator.process_index)
            return super().evaluation_loop(*args, **kwargs)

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
