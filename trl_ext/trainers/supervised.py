"""What SFT and DPO share."""

from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ..data.cells import PLACE, Rows
from ..data.lengths import LongRows
from ..hardware import memory_of, tokens_that_fit
from ..metrics import Means
from ..models.backbone import Model, context_length, without_peft
from .base import BaseTrainer
from .bridge import SupervisedBridge
from .companions import loading_options
from .config import BaseConfig, setting
from .opening import config_of

_TOKENS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids")


def max_length_setting() -> Any:
    return setting(
        None, "Rows with more tokens are cut. By default, as many as the model has positions.", positive=True
    )


def token_limit(model: str | Model, args: TrainingArguments) -> int:
    """The most tokens that a row may have. Only rotary positions can go on beyond those that a model was made with."""
    options = loading_options(args)
    config = config_of(model, options)
    positions = options.get("max_position_embeddings") or context_length(config)
    if args.max_length is None:
        return positions
    is_rotary = getattr(config.get_text_config(), "rope_parameters", None)
    return args.max_length if is_rotary else min(args.max_length, positions)


class SupervisedConfig(BaseConfig):
    def __post_init__(self: Any) -> None:
        self.checkpoints_when_needed = self.activation_checkpointing is None and self.gradient_checkpointing is None
        super().__post_init__()


class SupervisedTrainer(BaseTrainer, SupervisedBridge):
    """Accounts for long rows, evaluates to exact means, and recomputes activations only where memory needs it.

    Attributes:
        long_rows: For each dataset, by name, the places of the rows that were `cut` and that were `left_out`.
    """

    long_rows: dict[str, LongRows]
    _token_limit: int
    _eval_means: Means

    def _fitted(
        self, fit: Callable[..., tuple[Rows, LongRows]], rows: Rows, name: str, limit: int, args: TrainingArguments
    ) -> Rows:
        keeps_end = args.truncation_mode == "keep_end"
        rows, self.long_rows[name] = fit(rows, name, limit, keeps_end, says=args.process_index == 0)
        if isinstance(rows, IterableDataset) and name != "train" and args.world_size > 1:
            # Only its length tells which rows merely fill up the last batch.
            return Dataset.from_list([{key: row[key] for key in _TOKENS if key in row} for row in rows])
        return rows.remove_columns(PLACE) if PLACE in (rows.column_names or ()) else rows

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object) -> Tensor:
        lm = without_peft(self.model)
        if self.args.checkpoints_when_needed and not self.engine.is_sharded:
            needed = inputs["input_ids"].numel() > tokens_that_fit(lm.config, memory_of(self.args.device) // 4)
            if needed and not lm.is_activation_checkpointing:
                lm.activation_checkpointing_enable()
            elif lm.is_activation_checkpointing and not needed:
                lm.activation_checkpointing_disable()
        return super().training_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        self._eval_means = Means()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update({f"{metric_key_prefix}_{name}": x for name, x in self._eval_figures().items()})
        return output

    def _eval_figures(self) -> dict[str, float]:
        return self._eval_means.pop()

    def _rows_before_filling(self) -> int | None:
        """In a last batch that was filled up with repeats for several ranks, how many of this rank's rows are new."""
        accelerator, size = self.accelerator, self.args.per_device_eval_batch_size
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not (state.end_of_dataloader and state.remainder > 0):
            return None
        size = size // accelerator.num_processes if accelerator.split_batches else size
        return min(max(state.remainder - accelerator.process_index * size, 0), size)

    def _measure(self, step: Callable[[], tuple], weight_of: Callable[[str], Tensor | float]) -> tuple:
        """Run TRL's prediction `step`, and add this rank's figures under their weights. TRL would average batches."""
        (loss, *outputs), figures = self.measure_alone(step)
        for name, value in ({"loss": loss} | figures).items():
            self._eval_means.add(name, *(torch.as_tensor(x, device=loss.device) for x in (value, weight_of(name))))
        return loss, *outputs
