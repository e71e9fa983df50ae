"""Every private name of TRL's and transformers' trainers that we extend or use.

The rest of `trainers/` is written against the public methods here. `tests/trainers/test_trl_contract.py` reads this
file, so a release that moves one of those names fails there first.
"""

import copy
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import gather, gather_object, is_peft_model, pad_across_processes
from datasets import IterableDataset
from torch import Tensor, nn
from transformers import GenerationConfig, Trainer, TrainingArguments
from transformers.trainer import align_special_tokens, apply_liger_kernel
from trl.trainer.utils import print_prompt_completions_sample, redact_secrets

from ..data.cells import Row, Rows
from ..data.prompts import Prompt, check_room, endless, numbered
from ..data.template import Template
from ..metrics import Metrics
from ..models.backbone import Model, without_peft
from ..models.engine import Engine, check_gradients
from ..models.sharding import whole_state
from ..overrides import ConfigView, replaced
from ..rl import schedules
from ..rl.pacing import Pacing
from ..rl.plan import BatchPlan
from ..rl.rollout import Rollout, Sample
from ..rl.sampler import Sampler, Turn
from ..rl.scorer import Scored
from ..run_folder import CARD
from ..terminal import inert
from .checkpoints import Checkpoints
from .interrupts import Interrupts
from .outputs import Outputs
from .reward_sources import RewardCalls

_DUE = ("should_log", "should_evaluate", "should_save")
_NOTED_BY_US = re.compile(
    "num_tokens|reward(_std)?|frac_reward_zero_std|completions/(clipped_ratio|m(ean|in|ax)_.*length)"
)
# We call TRL's own, and take only part of what they do.
_NOT_EXTENSIBLE = {
    "_generate_and_score_completions",
    "_calculate_rewards",
    "_get_per_token_logps_and_entropies",
    "_compute_loss",
}


class View(ConfigView):
    """A trainer with some other attributes, to pass to a library's method as its `self`. Writes reach the trainer."""

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.viewed, name, value)

    __class__ = property(lambda self: type(self.viewed))  # type: ignore[assignment]  # TRL's profiler logs its name


@contextmanager
def allowing_adapters(reference: object = None) -> Iterator[None]:
    """TRL's constructors refuse an adapter on the output layer or on a `reference`, as their scoring misses it."""

    def is_peft_policy(model: nn.Module) -> bool:
        return model is not reference and is_peft_model(model)

    with ExitStack() as stack:
        for kind in ("dpo", "grpo", "sft"):
            if module := sys.modules.get(f"trl.trainer.{kind}_trainer"):
                stack.enter_context(replaced(module, BaseTunerLayer=(), is_peft_model=is_peft_policy))
        yield


def parse_as_dicts(config: type[TrainingArguments], *names: str) -> None:
    """Let these settings be given as JSON text."""
    config._VALID_DICT_FIELDS = [*config._VALID_DICT_FIELDS, *names]


@contextmanager
def checked_as_groups(args: TrainingArguments) -> Iterator[None]:
    """TRL's config refuses one sample for each prompt, part-way through its set-up. So show it a rollout of groups."""
    rows = args.generation_batch_size
    times = 2 if rows is None or rows == args.per_device_train_batch_size == 1 else 1  # a group needs two rows
    if rows:
        args.generation_batch_size *= times
    else:
        args.steps_per_generation = times * (args.steps_per_generation or args.gradient_accumulation_steps)
    with replaced(args, num_generations=max(rows or 0, 2), num_generations_eval=args.num_generations_eval or 1):
        yield
    args.generation_batch_size //= times
    args.steps_per_generation //= times


class Bridge(Trainer):
    """Hands saving, resuming and stopping to our objects."""

    method: str
    paper: tuple[str, str] | None = None  # its title and arXiv id, if not TRL's
    engine: Engine
    outputs: Outputs
    checkpoints: Checkpoints
    interrupts: Interrupts

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            cls._name, cls._tag_names = cls.method, ["trl", "trl-ext", cls.method.lower()]
        if cls.paper:
            cls._paper = dict(zip(("title", "id"), cls.paper, strict=True))

    def pop_trl_metrics(self) -> dict[str, list[float]]:
        noted = self._metrics["train" if self.model.training else "eval"]
        return {name: noted.pop(name) for name in list(noted)}

    def new_optimizer(self, module: nn.Module, args: TrainingArguments) -> torch.optim.Optimizer:
        """For another model, of the kind that the policy has."""
        return Trainer.create_optimizer(ConfigView(self, args=args, optimizer=None), module)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | float | None:
        norm = super()._get_grad_norm(model, grad_norm)
        if self.accelerator.mixed_precision != "fp16":  # whose scaler expects overflows, and skips them
            has_overflowed = self.is_deepspeed_enabled and getattr(model.optimizer, "overflow", False)
            check_gradients(model, torch.inf if has_overflowed else norm or 0.0, "model", self.state.global_step + 1)
        return norm

    def _run_epoch(self, **loop: object) -> None:
        if self.state.global_step < self.state.max_steps:  # or a finished run would take one more step when resumed
            super()._run_epoch(**loop)

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        with self.interrupts.between_steps():
            super()._maybe_log_save_evaluate(*args, **kwargs)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir:  # into a checkpoint, which is written aside as a whole
            self.write_model(output_dir)
            return
        pushes = self.args.push_to_hub and not _internal_call
        if not (pushes and self.outputs.is_home(output_dir)):
            self.outputs.save(self.write_model, self.state.global_step, output_dir)
        if pushes:
            self.push_to_hub(commit_message="Model save")  # which saves

    def save_without_push(self) -> None:
        self.save_model(_internal_call=True)

    def write_model(self, folder: str) -> None:
        """Under FSDP2 and ZeRO too, write a plain model with its float32 weights, however checkpoints are sharded."""
        if self.engine.is_sharded and self.engine.is_known and not getattr(self.model, "is_quantized", False):
            self._save(folder, whole_state(self.accelerator.unwrap_model(self.model), self.args.should_save))
        else:
            super().save_model(folder, _internal_call=True)
        for model in self.checkpoints.other_models:
            model.save_weights(Path(folder))

    def trl_card(self, *args: object, **kwargs: object) -> str:
        """TRL writes its card straight into `output_dir`, and names in it any base that is no folder at present."""
        base = self.model.config.name_or_path
        config = ConfigView(self.model.config, _name_or_path="" if Path(base).is_absolute() else base)
        with tempfile.TemporaryDirectory() as scratch:
            view = View(
                self, args=ConfigView(self.args, output_dir=scratch), model=ConfigView(self.model, config=config)
            )
            super().create_model_card.__func__(view, *args, **kwargs)
            return Path(scratch, CARD).read_text(encoding="utf-8")

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.store_flos()  # which `Trainer` leaves out for a trial
        write = partial(super()._save_checkpoint, model)  # with the folder to write into as its trial
        checkpoint = self.checkpoints.write(self.outputs.folder, self.state, write)
        if self.args.push_to_hub:
            self.push_checkpoint(checkpoint)

    def _get_output_dir(self, trial: object) -> str:
        return str(trial) if isinstance(trial, Path) else super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """`Trainer` calls this before the checkpoint is in place."""

    def _finish_current_push(self) -> None:
        self.outputs.wait_for_push()

    # Resuming

    def create_scheduler(self, *args: object, **kwargs: object) -> torch.optim.lr_scheduler.LRScheduler:
        scheduler = super().create_scheduler(*args, **kwargs)
        self.optimizer_settings = schedules.settings_of(scheduler)  # before any engine loads a checkpoint's
        return scheduler

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self.checkpoints.policy.load_weights(Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        """The one step of a resume that every engine takes."""
        super()._load_optimizer_and_scheduler(checkpoint)
        schedules.restore_settings(self.lr_scheduler, self.optimizer_settings)
        self.checkpoints.restore(Path(checkpoint), self.state)

    def _load_best_model(self) -> None:
        if self.engine.is_sharded:
            super()._load_best_model()
        for model in self.checkpoints.other_models if self.engine.is_sharded else self.checkpoints.models:
            model.load_weights(Path(self.state.best_model_checkpoint))


class SupervisedBridge(Bridge):
    @property
    def has_pictures(self) -> bool:
        return self._is_vision_dataset

    def _prepare_dataset(self, *args: object, **kwargs: object) -> Rows:
        return self.prepare_dataset(super()._prepare_dataset, *args, **kwargs)

    def measure_alone(self, step: Callable[[], tuple]) -> tuple[tuple, dict[str, float]]:
        """The results and figures of TRL's prediction `step` on this rank. TRL would average them over ranks."""
        alone = ConfigView(self.accelerator, gather=torch.atleast_1d, gather_for_metrics=torch.atleast_1d)
        with replaced(self, accelerator=alone):
            results = step()
        figures = self.pop_trl_metrics()
        if "num_tokens" in figures:  # a count, which TRL logs as it is
            self._metrics["eval"]["num_tokens"] = figures.pop("num_tokens")
        return results, {name: values[-1] for name, values in figures.items()}


class DPOBridge(SupervisedBridge):
    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> Rows:
        self.take_fast_path()  # TRL calls this from its constructor
        return super()._precompute_ref_logps(*args, **kwargs)


class OnlineBridge(Bridge):
    """Takes `trl.GRPOTrainer` apart into sampling with rewards, and a loss. The stages between those are ours."""

    metrics: Metrics
    template: Template
    sampler: Sampler
    pacing: Pacing
    positions: int
    has_dropped_update = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if unused := sorted(_NOT_EXTENSIBLE & vars(cls).keys()):
            raise TypeError(f"trl-ext's trainers would not call {unused}. Override `make_rollout` or `loss`.")

    def __init__(
        self, model: object, functions: list, weights: list | None, args: trl.GRPOConfig, **kwargs: object
    ) -> None:
        # TRL would reload the reference from the policy's path, and so miss any change made in memory.
        # Its `generate` cannot honour stop strings, and it would take a completion that one ended for a cut-off one.
        sampling = {name: x for name, x in (args.generation_kwargs or {}).items() if name != "stop_strings"}
        ours = dict.fromkeys(("sync_ref_model", "mask_truncated_completions", "cast_lm_head_to_fp32"), False)
        with (
            replaced(args, **ours, beta=0.0, reward_weights=weights, generation_kwargs=sampling or None),
            allowing_adapters(),
        ):
            super().__init__(model, functions, args, **kwargs)
        self.beta = args.beta
        self.num_completions_to_print = 0  # we print its table ourselves

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        if not isinstance(self.train_dataset, IterableDataset):
            return super().get_train_dataloader()
        stream = endless(self.train_dataset, self.shuffle_dataset, self.args.seed)
        return trl.GRPOTrainer.get_train_dataloader(View(self, train_dataset=stream, shuffle_dataset=False))

    def _prepare_for_training(self, max_steps: int, *rest: object) -> tuple:
        self.begin_run(max_steps)
        return super()._prepare_for_training(self.pacing.policy_updates(BatchPlan.of(self.args), max_steps), *rest)

    def _evaluate(self, trial: object, ignore_keys_for_eval: object, skip_scheduler: bool = False) -> dict[str, float]:
        figures = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler or self.pacing.is_warming_up)
        if not skip_scheduler:
            self.pacing.follow_evaluation(figures)
        return figures

    # Sampling

    def tokenize(self, prompts: list[Prompt]) -> tuple[list[list[int]], list | None]:
        """Each prompt's tokens, and any images."""
        prompt_ids, images = super()._tokenize_prompts(prompts)
        if not self.environment_factories:
            prompt_ids = [self.template.special_ids(x) or ids for x, ids in zip(prompts, prompt_ids, strict=True)]
        return prompt_ids, images

    def _tokenize_prompts(self, prompts: list[Prompt]) -> tuple[list[list[int]], list | None]:
        prompt_ids, images = self.tokenize(prompts)
        check_room(numbered(prompts, "the batch"), prompt_ids, self.positions, self.max_completion_length or 1)
        return prompt_ids, images

    def image_inputs(self, images: list, input_ids: Tensor) -> dict[str, Tensor]:
        return self._get_image_inputs(images, input_ids)

    def sample_turn(self, prompts: list[Prompt]) -> list[list[int]]:
        with self.sampler.gathered():
            return self._generate_single_turn(*self._tokenize_prompts(prompts), 1).ids

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: list | None, num_generations: int) -> Turn:
        trl_turn, whole = super()._generate_single_turn, self.sampler.whole_policy

        def generate(rows: list[int]) -> Turn:
            with (
                # `generate` would take each setting that the trainer leaves unset from the model's own config.
                replaced(without_peft(whole or self.model), generation_config=GenerationConfig()),
                replaced(whole, generate=partial(whole.generate, synced_gpus=False)) if whole else nullcontext(),
                replaced(self, model_wrapped=whole or self.model_wrapped),
            ):
                chosen = [prompt_ids[row] for row in rows], images and [images[row] for row in rows]
                return Turn(*trl_turn(*chosen, num_generations))

        with self.metrics.clock.phase("sampling"):
            return self.sampler.turn(prompt_ids, generate)

    def trl_samples(self, rows: list[Row], calls: RewardCalls) -> list[Sample]:
        """TRL's rollout, with its tools, environments and images, but without its scoring or its logs."""
        generated: dict[str, Any] = {}

        def generate(prompts: list[Prompt]) -> tuple:
            with nullcontext() if self.rollout_func else self.sampler.gathered():
                generated.update(prompts=prompts, results=self._generate(prompts))
            return generated["results"]

        def reward(*args: object) -> Tensor:
            with self.metrics.clock.phase("rewards"):
                return trl.GRPOTrainer._calculate_rewards(View(self, reward_funcs=calls.functions), *args)

        unused: dict[str, object] = {"prompt": [], "completion": [], "advantages": [], "rewards": defaultdict(list)}
        view = View(
            self,
            _generate=generate,
            _calculate_rewards=reward,
            _get_per_token_logps_and_entropies=lambda *_, **__: (None, None, None),
            _logs=self._logs | unused,
            beta=0.0,
        )
        seen = self.state.num_input_tokens_seen
        batch = trl.GRPOTrainer._generate_and_score_completions(view, rows)
        self.state.num_input_tokens_seen = seen
        by_function = {f"rewards/{name}/{kind}" for name in self.reward_func_names for kind in ("mean", "std")}
        for name, values in self.pop_trl_metrics().items():
            if not (_NOTED_BY_US.fullmatch(name) or name in by_function):
                self.metrics.noted[name] += values

        prompt_ids, completion_ids, tool_masks, completions, *_ = generated["results"]
        logps, candidates, images = map(batch.get, ("sampling_per_token_logps", "sampling_mask", "images"))
        return [
            Sample(
                prompt_ids[row],
                ids,
                rewards,
                is_truncated=not self.sampler.stops.has_ended(ids),
                tool_mask=tool_masks and tool_masks[row],
                images=images and images[row],
                sampling_logps=None if logps is None else logps[row, : len(ids)],
                sampling_mask=None if candidates is None else candidates[row, : len(ids)],
                prompt=generated["prompts"][row],
                completion=completions[row],
            )
            for row, (ids, rewards) in enumerate(zip(completion_ids, calls.by_row(), strict=True))
        ]

    # The table of `log_completions`

    def clear_table(self) -> None:
        for column in self._logs.values():
            column.clear()

    def print_table(self) -> None:
        """TRL would pass on the escape codes of prompts and completions."""
        logs, step, rows = self._logs, self.state.global_step, self.args.num_completions_to_print
        extra = inert({name: [x if isinstance(x, list) else str(x) for x in xs] for name, xs in logs["extra"].items()})
        texts = (inert(list(logs[name])) for name in ("prompt", "completion"))
        print_prompt_completions_sample(*texts, logs["rewards"], logs["advantages"], step, rows, extra)

    def add_to_table(self, samples: list[Sample], advantages: Tensor) -> None:
        rows = gather_object([(redact_secrets([s.prompt, s.completion]), s.rewards) for s in samples])
        self._logs["advantages"].extend(gather(advantages).tolist())
        for (prompt, completion), rewards in rows:
            self._logs["prompt"].append(prompt)
            self._logs["completion"].append(completion)
            for name, total in {reward.name or "reward": reward.total for reward in rewards}.items():
                self._logs["rewards"][name].append(total)

    # Updates

    def trl_loss(self, part: Rollout, scored: Scored, plan: BatchPlan, beta: float) -> Tensor:
        """TRL's loss on the results of our forward pass, for the `share` of a micro-batch that `part` is."""
        view = View(
            self,
            _get_per_token_logps_and_entropies=lambda *_, **__: (scored.logps, scored.entropy, scored.router_loss),
            beta=beta,
            args=ConfigView(self.args, steps_per_generation=plan.micro_batches),
            accelerator=ConfigView(self.accelerator, gather=_gather_uneven),
        )
        tokens = scored.logps.new_full((), part.tokens * part.share)
        return part.share * trl.GRPOTrainer._compute_loss(view, None, part.to_dict() | {"num_items_in_batch": tokens})

    def _prepare_inputs(self, generation_batch: Rollout) -> Rollout:
        """TRL would sample here. What `backward` passes is ready."""
        return generation_batch

    def backward(self, model: nn.Module, part: Rollout) -> Tensor:
        """`compute_loss`, and its backward pass under the run's engine."""
        return super(trl.GRPOTrainer, self).training_step(model, part)

    def learn(self, model: Model, parts: list[Rollout], accepts: Callable[[], bool]) -> Tensor:
        """Add up the gradients of a micro-batch's passes. If that ends an update, drop it unless it `accepts` it."""
        accelerator, accepts = self.accelerator, cache(accepts)
        ends_update, total = accelerator.sync_gradients, torch.zeros((), device=accelerator.device)

        def veto(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if not accepts():
                optimizer.zero_grad()

        # DeepSpeed steps inside the last backward pass. Any optimiser passes over a weight that has no gradient.
        with model.optimizer.optimizer.register_step_pre_hook(veto) if self.is_deepspeed_enabled else nullcontext():
            for part in parts:
                accelerator.sync_gradients = ends_update and part is parts[-1]
                # A sharded model would have to hold whole gradients to put off adding them up.
                with nullcontext() if part is parts[-1] or self.engine.is_sharded else accelerator.no_sync(model):
                    total += self.backward(model, part)
        self.has_dropped_update = ends_update and not accepts()
        if self.has_dropped_update:
            model.zero_grad()
        return total

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | float | None:
        return 0.0 if self.has_dropped_update else super()._get_grad_norm(model, grad_norm)

    # The open loop. `Trainer` has one method for setting up and for running, so these call its steps one by one.

    def set_up_run(self, checkpoint: str | None, max_steps: int) -> None:
        args, options = self.args, dict(self.args.activation_checkpointing_kwargs or {})
        if args.use_liger_kernel:
            apply_liger_kernel(self.model, args.liger_kernel_config)
        if args.activation_checkpointing:
            layers = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            self.model.activation_checkpointing_enable(options or None, **layers)
        align_special_tokens(self.model, self.processing_class)
        if checkpoint and not self.engine.is_sharded:
            self._load_from_checkpoint(checkpoint)
        self.accelerator.free_memory()
        self._init_training_state(max_steps, max_steps, 1, checkpoint, None)
        self.begin_run(max_steps)
        super()._prepare_for_training(max_steps, None, checkpoint)
        self._initial_global_step = self._globalstep_last_logged = self.state.global_step
        self._initial_num_input_tokens_seen = self.state.num_input_tokens_seen
        self._tr_loss, self._total_loss_scalar = torch.zeros((), device=args.device), 0.0
        self.model_wrapped.zero_grad()
        self._load_rng_state(checkpoint)

    def announce_run(self, evaluates: bool) -> None:
        self.is_in_train, self.start_time = True, time.time()
        self.control: Any = self.callback_handler.on_train_begin(self.args, self.state, self.control)
        if evaluates:
            self._evaluate(None, None, skip_scheduler=True)

    def run_updates(self, plan: BatchPlan, epoch: int) -> Callable[[], None]:
        """Make the updates on the rollout in hand. Returns a function that logs, evaluates and saves as fell due."""
        calls: list[tuple[Any, ...]] = []

        def put_off(*args: object, **kwargs: object) -> None:
            calls.append((args, kwargs, copy.copy(self.control)))

        def catch_up() -> None:
            vars(self.control).update({name: any(getattr(call[2], name) for call in calls) for name in _DUE})
            self._maybe_log_save_evaluate(*calls[-1][0], **calls[-1][1])

        run_epoch = partial(Trainer._run_epoch, View(self, _maybe_log_save_evaluate=put_off), self.model_wrapped, epoch)
        fresh = {"resume_from_checkpoint": None, "epochs_trained": 0, "steps_trained_in_current_epoch": 0}
        self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        with replaced(self.args, gradient_accumulation_steps=plan.accumulation):  # fewer, if there are fewer rows
            run_epoch([[Row()]] * plan.steps, plan.steps, plan.updates, None, None, self.start_time, **fresh)
        return catch_up

    def end_run(self) -> None:
        self._finalize_training(None, 0, self.start_time)


def _gather_uneven(x: Tensor) -> Tensor:
    """TRL gathers a metric for each row and skips NaN, and a pass may have other numbers of rows on other ranks."""
    return gather(pad_across_processes(x, pad_index=torch.nan) if x.is_floating_point() else x)
