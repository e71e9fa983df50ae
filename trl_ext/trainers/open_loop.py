"""`generate` and `step`, for driving training from a loop of one's own."""

import time
from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from ..overrides import replaced
from . import schedules
from .given import Sample
from .progress import ENDLESS
from .prompts import check_prompt_list, numbered
from .scores import Scores


class Completion(str):
    """A completion's text, which remembers the `token_ids` that were sampled. Encoding it again may give others."""

    token_ids: list[int]


class OpenLoop(Scores):
    """Runs `Trainer`'s own set-up once, and then its own loop over one given rollout at a time."""

    _loop: dict[str, Any] | None = None  # what `Trainer` passes to each of its epochs
    _is_opening = False

    def resume(self, checkpoint: str | bool | None = True) -> None:
        """Go on from a `checkpoint` folder, or the last one, with `generate` and `step`."""

        def hold(**loop: Any) -> None:
            self._loop, self.control.should_training_stop = loop, True

        with (
            replaced(self, get_train_dataloader=lambda: iter(()), _run_epoch=hold, _finalize_training=lambda *_: None),
            replaced(self, _is_opening=True),
            replaced(self.args, max_steps=self._last_step),
        ):
            self.train(checkpoint)
        if self._loop is None:
            raise ValueError(
                f"The run has taken its {self.args.max_steps} steps. Raise `max_steps`, or leave it unset."
            )
        self._load_rng_state(self._loop["resume_from_checkpoint"])
        self.control.should_training_stop = False

    @property
    def _last_step(self) -> int:
        if self.args.max_steps < 0 and 0 < self.args.warmup_steps < 1:
            raise ValueError("A fractional `warmup_steps` needs `max_steps`.")
        return ENDLESS if self.args.max_steps < 0 else self.args.max_steps

    @property
    def _steps_left(self) -> int:
        return self._last_step - self.state.global_step

    def _opened(self) -> dict[str, Any]:
        if self._loop is None and self.state.global_step:  # after `train` or `finish`, everything is set up
            self._loop = {"model": self.model_wrapped, "start_time": time.time(), "trial": None}
            self._loop |= {"ignore_keys_for_eval": None, "epochs_trained": 0, "steps_trained_in_current_epoch": 0}
            self.state.max_steps, self.is_in_train = self._last_step, True
            self.control: Any = self.callback_handler.on_train_begin(self.args, self.state, self.control)
        elif self._loop is None:
            self.resume(self.args.resume_from_checkpoint)
        assert self._loop is not None
        return self._loop

    def _plan_step(self, updates: int) -> None:
        """Before a rollout of so many `updates`, make the schedule end with the run."""
        self.state.max_steps = self._last_step
        if not self.is_schedule_given:
            taken = getattr(schedules.unwrapped(self.lr_scheduler), "last_epoch", 0)  # none during a critic's warm-up
            schedules.stretch(self.lr_scheduler, self.args, taken + self._steps_left)

    def finish(self) -> None:
        """End as `train()` does: close the trackers, wait for pushes, and load the best checkpoint if asked."""
        if self._loop:
            self._finalize_training(None, 0, self._loop["start_time"])
            self._loop = None

    def generate(self, prompts: Sequence[Any]) -> list[Completion]:
        """Sample one turn for each of `prompts` (text or chats), as training would."""
        _check(prompts)
        if self.optimizer is None and (self.args.resume_from_checkpoint or self.is_sharded):
            self._opened()
        with self.clock.running("sampling"), self._whole_policy():
            prompt_ids, images = self._tokenize_prompts(list(prompts))
            sampled, *_ = self._generate_single_turn(prompt_ids, images, 1)
        completions = [Completion(text) for text in self._tokenizer.batch_decode(sampled, skip_special_tokens=True)]
        for completion, ids in zip(completions, sampled, strict=True):
            completion.token_ids = ids
        return completions

    def step(self, prompts: Sequence[Any], completions: Sequence[Any], rewards: Sequence[Any]) -> dict[str, float]:
        """Learn from one rollout, with all its epochs and updates. Returns the means of its metrics.

        Args:
            prompts: Text or chats. For GRPO, each `num_generations` in a row are a group.
            completions: From `generate`, or token ids, or text, which gets a stop token.
            rewards: For each completion a number, `None` to leave it out, or for PPO a number for each token.
        """
        _check(prompts)
        loop, args, rows = self._opened(), self.args, len(prompts)
        if self._steps_left <= 0:
            raise ValueError(f"The run has taken its {args.max_steps} steps. Raise `max_steps`, or leave it unset.")
        if self.control.should_training_stop:
            raise ValueError("A callback has stopped the run, as `trainer.control.should_training_stop` shows.")
        self._check_row_counts(rows, len(completions), len(rewards))
        samples = self._samples(list(prompts), completions, rewards)
        accumulated = min(args.gradient_accumulation_steps, rows)
        updates = -(-rows // (args.per_device_train_batch_size * accumulated))
        updates = min(updates, rows // accumulated)
        self._plan_step(updates * self.num_iterations)
        micro_batches = updates * accumulated * self.num_iterations
        loop = loop | {
            "train_dataloader": [[{"prompt": prompt} for prompt in prompts]] * micro_batches,
            "steps_in_epoch": micro_batches,
            "num_update_steps_per_epoch": updates * self.num_iterations,
            "epoch": self.rollouts_made,
            "resume_from_checkpoint": None,
        }
        with replaced(args, steps_per_generation=updates * accumulated, gradient_accumulation_steps=accumulated):
            return self._learn(samples, loop)

    def _check_row_counts(self, prompts: int, completions: int, rewards: int) -> None:
        if not prompts == completions == rewards:
            raise ValueError(f"There are {prompts} prompts, {completions} completions and {rewards} rewards.")
        if len(set(counts := gather_object([prompts]))) > 1:
            raise ValueError(f"Every process must pass as many rows, not {counts}.")
        if sum(counts) % self.num_generations:
            raise ValueError(f"{sum(counts)} rows are not whole groups of `num_generations={self.num_generations}`.")

    def _samples(self, prompts: list[Any], completions: Sequence[Any], rewards: Sequence[Any]) -> list[Sample]:
        with replaced(self, max_completion_length=1):
            prompt_ids, images = self._tokenize_prompts(prompts)
        vocabulary, samples = self.model.config.get_text_config().vocab_size, []
        for row, (given, reward) in enumerate(zip(completions, rewards, strict=True)):
            ids = given.token_ids if isinstance(given, Completion) else given
            ids = ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else ids
            if not (isinstance(ids, list | tuple) and all(isinstance(token, Integral) for token in ids)):
                ids = self._finished_ids(prompts[row], ids, f"Row {row}")
            if not 0 < len(ids) <= self.positions - len(prompt_ids[row]):
                raise ValueError(
                    f"Row {row} has a completion of {len(ids)} tokens. It needs at least one, and must fit the "
                    f"model's {self.positions} positions with its prompt."
                )
            if not all(0 <= token < vocabulary for token in ids):
                raise ValueError(f"Row {row} has a token id outside the vocabulary of {vocabulary}.")
            is_dense = self.takes_token_rewards and (isinstance(reward, list | tuple) or getattr(reward, "ndim", 0))
            by_kind = [None, reward] if is_dense else [reward, None]
            samples.append(Sample(prompt_ids[row], list(map(int, ids)), by_kind, images=images and images[row]))
        return samples

    def _learn(self, samples: list[Sample], loop: dict[str, Any]) -> dict[str, float]:
        """Logs, evaluations and saves that fall due are made at the end, so that a checkpoint holds whole steps."""
        due: dict[str, bool] = defaultdict(bool)
        last_call: list[Any] = []

        def put_off(*args: Any, **kwargs: Any) -> None:
            for name in ("should_log", "should_evaluate", "should_save"):
                due[name] |= getattr(self.control, name)
            last_call[:] = args, kwargs

        self._drop_rollout()
        self.model.train()
        noted: dict[str, list[float]] = defaultdict(list)
        with (
            replaced(self, _metrics={"train": noted}, _maybe_log_save_evaluate=put_off, **_REWARD_SOURCES),
            self._giving(samples),
        ):
            self._run_epoch(**loop)
        self._drop_rollout()
        # TRL's means by reward function say nothing here that `reward` does not.
        noted = {name: values for name, values in noted.items() if not name.startswith("rewards/")}
        for name, values in noted.items():
            self._metrics["train"][name] = values if name == "num_tokens" else self._metrics["train"][name] + values
        for name, is_due in due.items():
            setattr(self.control, name, is_due)
        self._maybe_log_save_evaluate(*last_call[0], **last_call[1])
        return {name: float(torch.tensor(values, dtype=torch.float64).nanmean()) for name, values in noted.items()}


def _check(prompts: Sequence[Any]) -> None:
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError("`prompts` must be a list of at least one prompt.")
    check_prompt_list(numbered(prompts, "`prompts`"))


# In the place of the trainer's reward functions: a sample holds its score, or else its rewards for each token.
_REWARD_SOURCES: dict[str, Any] = {
    "reward_funcs": ["given", "tokens"],
    "reward_func_names": ["given", "tokens"],
    "token_reward_funcs": ["tokens"],
    "reward_weights": torch.ones(2),
    "reward_processing_classes": [None, None],
}
