"""Keeps a run's metrics and a few of its completions for `trl-ext report`."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..files import write_whole
from ..report.record import FOLDER, FORMAT_VERSION, LOG, SAMPLES
from ..rl.rollout import Rollout
from ..stateful import Plain

_ROWS = 4
_SECONDS_BETWEEN_WRITES = 10
_SETTINGS = ("beta", "learning_rate", "value_learning_rate", "critic", "max_completion_length", "missing_eos_penalty")


class Recorder(TrainerCallback):
    """Appends each log entry to a file, and keeps rows of the first and the latest rollout."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, claim_folder: Callable[[], Path]) -> None:
        self._tokenizer, self._claim_folder = tokenizer, claim_folder
        self._records = self._is_resumed = False
        self._folder: Path | None = None
        self._first: list[Plain] = []
        self._latest: tuple[int, Rollout] | None = None
        self._written_at = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *rest: object, **kwargs: object) -> None:
        self._records, self._is_resumed = args.should_save, state.global_step > 0
        self._folder, self._first, self._latest = None, [], None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *rest: object, **kwargs: object) -> None:
        """The record begins here, so that a run that fails before its first step leaves the folder as it was."""
        if self._folder or not self._records:
            return
        self._folder = folder = self._claim_folder() / FOLDER
        folder.mkdir(exist_ok=True)
        if self._is_resumed and (folder / SAMPLES).exists():
            self._first = json.loads((folder / SAMPLES).read_bytes())[:1] or self._first
        self._write_samples()
        settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
        entries = [{"format_version": FORMAT_VERSION, "settings": settings}, *state.log_history]
        (folder / LOG).write_text("".join(json.dumps(entry, default=float) + "\n" for entry in entries))

    def note(self, step: int, batch: Rollout) -> None:
        """Keep some rows of a rollout. They are turned into text only when they are written."""
        if self._records:
            self._latest = step, batch.take(range(0, len(batch), math.ceil(len(batch) / _ROWS)))
            self._first = self._first or [self._rollout(*self._latest)]

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Plain, **kwargs: object
    ) -> None:
        if self._folder:
            with (self._folder / LOG).open("a") as file:
                print(json.dumps(logs | {"step": state.global_step}, default=float), file=file)
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self._write_samples()

    def on_save(self, *args: object, **kwargs: object) -> None:
        self._write_samples()

    on_train_end = on_save

    def _write_samples(self) -> None:
        if not self._folder:
            return
        is_new = self._latest and self._latest[0] != self._first[0]["step"]
        rollouts = self._first + ([self._rollout(*self._latest)] if self._latest and is_new else [])
        write_whole(self._folder / SAMPLES, json.dumps(rollouts))
        self._written_at = time.monotonic() if rollouts else 0.0

    def _rollout(self, step: int, batch: Rollout) -> Plain:
        mask, advantages, samples = batch.mask, batch.token_advantages, []
        for row, length in enumerate(batch.completion_mask.sum(dim=1).tolist()):
            sample = {
                "prompt": self._tokenizer.decode(batch.prompt_ids[row][batch.prompt_mask[row].bool()]),
                "score": float(batch.raw_scores[row]),
                "is_demo": bool(batch.is_demo[row]),
                "tokens": _pieces(batch.completion_ids[row, :length].tolist(), self._tokenizer),
                "chosen": mask[row, :length].tolist(),
                "advantages": advantages[row, :length].tolist(),
                "values": None if batch.old_values is None else batch.old_values[row, :length].tolist(),
            }
            samples += [sample] if length else []
        return {"step": step, "samples": samples}


def _pieces(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The text that each token adds. One that holds part of a character adds nothing until the character is whole."""
    pieces, context, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # Tokens are decoded after the ones before them, or some tokenizers would drop their leading space.
        before, text = (
            tokenizer.decode(ids[context:stop], clean_up_tokenization_spaces=False) for stop in (start, end)
        )
        is_whole = not text.endswith("\ufffd") or end == len(ids) or end - start > 3
        pieces.append(text[len(before) :] if is_whole else "")
        if is_whole:
            context, start = start, end
    return pieces
