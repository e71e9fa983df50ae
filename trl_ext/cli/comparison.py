"""Showing a model on held-out rows, before and after it trains."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from datasets import IterableDataset
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import Trainer, TrainerCallback

from ..data.cells import Row
from ..rewards.text import text_of
from ..terminal import inert
from .loading import Data
from .prompting import show_first_prompt

_SAMPLES_SHOWN = 5
_ONLINE_FIGURES = {"reward": "mean reward", "objective/kl": "KL", "kl": "KL per token"}
_SUPERVISED_FIGURES = ("loss", "loss/lm", "loss/kd", "mean_token_accuracy", "rewards/accuracies", "rewards/margins")


class _Evaluations(TrainerCallback):
    """Keeps the metrics and samples of the first evaluation and of the latest."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.metrics: list[dict[str, float]] = []
        self.samples: list[list[Row]] = []

    def on_evaluate(self, *args: object, metrics: dict[str, float], **kwargs: object) -> None:
        self.metrics = [*self.metrics[:1], metrics]
        self.samples = [*self.samples[:1], getattr(self.trainer, "eval_samples", [])]


@contextmanager
def before_and_after(trainer: Trainer, data: Data) -> Iterator[None]:
    """Goes around the lines that train and save, and ends with a table of the model before and after them.

    It also prints the first prompt as the model reads it, and shuffles a stream for SFT and DPO, which do not.
    """
    args, evaluations = trainer.args, _Evaluations(trainer)
    show_first_prompt(data.first, trainer)
    if trainer.engine.is_sharded and not args.do_train:
        raise ValueError("A run that does not train evaluates in one process or under DDP, and not under FSDP or ZeRO.")
    # Only now, since TRL looks at the first row many times, and would fill the shuffle's buffer for each.
    if isinstance(trainer.train_dataset, IterableDataset) and not data.prompts_only:
        trainer.train_dataset = trainer.train_dataset.shuffle(seed=args.seed)
    trainer.add_callback(evaluations)
    args.eval_on_start = True  # inside `train`, where engines have been set up
    yield
    if args.do_train:
        trainer.save_state()
        trainer.save_metrics("eval", trainer.evaluate())
    else:
        trainer.evaluate()
    if trainer.accelerator.is_main_process:
        Console().print(_table(evaluations, trainer, data.prompts_only))
        folder = args.output_dir
        saved = f"The model is saved in {folder}. To see how it went: trl-ext report {shlex.quote(folder)}"
        print(inert(saved) if args.do_train else "Nothing was trained or saved.")


def _table(found: _Evaluations, trainer: Trainer, has_samples: bool) -> Table:
    headings = ("before", "after") if len(found.metrics) == 2 else ("as it is",)
    table, figures = Table("held out", *headings), list(_SUPERVISED_FIGURES)
    if has_samples:
        rows = list(zip(*found.samples, strict=True))
        table = Table("prompt", *headings, title=f"{len(rows)} completions of held-out prompts", show_lines=True)
        for samples in rows[:: trainer.num_generations_eval][:_SAMPLES_SHOWN]:
            table.add_row(_text(samples[0]["prompt"]), *(_text(sample["completion"]) for sample in samples))
        figures = [*_ONLINE_FIGURES, *trainer.evaluation.results]
    for name in figures:
        values = [metrics.get(f"eval_{name}") for metrics in found.metrics]
        if None not in values:
            table.add_row(_text(_ONLINE_FIGURES.get(name, name)), *(f"{value:.3f}" for value in values), style="bold")
    return table


def _text(sample: str | list[Row]) -> Text:
    """Text, or a chat's last message, shown as it is: never as markup or terminal codes."""
    return Text(inert(" ".join(text_of(sample).split())))
