"""What PPO and GRPO share: a source's samples become a rollout, and the policy learns from its micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin, ProgressCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from ..data.cells import Row, Rows
from ..data.prompts import (
    Prompt,
    carrying_tools,
    check_chat_template,
    check_prompts,
    check_room,
    named_datasets,
    prompt_batches,
)
from ..data.template import Template
from ..fast.gradients import reserve_for_update
from ..fast.scoring import add_fast_scoring, is_fast
from ..metrics import Metrics
from ..models.backbone import Model, context_length
from ..models.copying import skeleton
from ..models.preparation import disable_dropout, run_head_in_float32
from ..ranks import sum_over_ranks
from ..rewards import ModelReward
from ..rl.custom import as_list, checked_like
from ..rl.evaluation import Evaluation
from ..rl.judge import Judge, note_lengths
from ..rl.minibatches import Minibatches
from ..rl.pacing import Pacing
from ..rl.plan import BatchPlan
from ..rl.reference import Reference
from ..rl.rollout import Rollout, Sample
from ..rl.sampler import Sampler, Stops
from ..rl.scorer import NO_GRAD_ROOM, Scored, Scorer
from ..rl.sources import DEMO_COLUMN, Completion, Demonstrations, Given, PolicySource, Source
from ..stateful import Plain
from .base import BaseTrainer, Foundation
from .bridge import OnlineBridge
from .companions import ModelSource
from .online_config import OnlineConfig
from .open_loop import OpenLoop
from .opening import load_processor, open_policy
from .progress import BriefProgress, Timing
from .reward_sources import RewardCalls, as_functions, check_references

_AVERAGED_BY_ROW = ("grpo", "sapo", "dr_grpo", "luspo")
_SURROGATE_SETTINGS = (
    *("loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level"),
    *("top_entropy_quantile", "off_policy_mask_threshold", "use_vllm"),
)


class OnlineTrainer(BaseTrainer, OnlineBridge, trl.GRPOTrainer, Foundation):
    """`trl.GRPOTrainer` on the fast path, with checked rewards, an exact reference and exact resumes.

    Args:
        ref_model: The reference for the KL, as an id, path or model. By default, the policy as it is now.
        token_reward_funcs: For PPO, reward functions that return a number for each token of each completion.
        policy_loss_func: `(logps, old_logps, advantages, mask) -> losses`, each (B, T), in the place of the clipped
            surrogate.
        eval_metrics: Metrics of the `evaluate` library to report on evaluation's completions: names, loaded metrics or
            `MetricReward`s.

    Attributes:
        source: Where the completions of `train()` come from.
        reward_stats: The running statistics of the scores.
    """

    method = "GRPO"
    has_token_advantages = True
    pacing = Pacing()
    args: OnlineConfig

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: object,
        args: OnlineConfig,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        reward_processing_classes: object = None,
        *,
        ref_model: ModelSource | None = None,
        token_reward_funcs: object = None,
        policy_loss_func: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
        eval_metrics: object = None,
        **kwargs: object,
    ) -> None:
        self.token_reward_funcs, self.policy_loss_func = as_list(token_reward_funcs), policy_loss_func
        if self.token_reward_funcs and not self.has_token_advantages:
            raise ValueError("`token_reward_funcs` need PPO: GRPO has one advantage for each completion.")
        if policy_loss_func and (unused := args.changed(*_SURROGATE_SETTINGS)):
            raise ValueError(f"{unused} shape the loss that `policy_loss_func` takes the place of.")
        if not args.beta and (ref_model is not None or args.sync_ref_model):
            raise ValueError("With `beta=0` there is no reference, so `ref_model` and `sync_ref_model` have no effect.")
        kwargs["processing_class"] = processing_class
        policy = open_policy(model, args, kwargs)
        datasets = {} if kwargs.get("environment_factory") else named_datasets(train_dataset, eval_dataset)
        for name, dataset in datasets.items():
            check_prompts(dataset, name)
            check_chat_template(dataset, name, lambda: kwargs["processing_class"] or load_processor(policy, args))
        functions = as_functions(reward_funcs, reward_processing_classes, args)
        check_references(functions, datasets)

        # TRL insists on prompts and rewards, which an open loop brings itself.
        is_open = train_dataset is None and not kwargs.get("environment_factory")
        sources = functions + self.token_reward_funcs
        super().__init__(
            policy,
            sources if sources or not is_open else [_no_reward],
            args.reward_weights and [*args.reward_weights, *[1.0] * len(self.token_reward_funcs)],
            args,
            train_dataset=Dataset.from_dict({"prompt": [""]}) if is_open else train_dataset,
            eval_dataset=eval_dataset,
            **kwargs,
        )
        self.train_dataset: Rows | None = None if is_open else self.train_dataset
        self.engine.check(self.method, self.model)
        self.metrics = Metrics()
        self._set_up_policy()
        self._set_up_learning(ref_model)
        self.source = self._new_source({**kwargs, "reward_funcs": functions})
        self.evaluation = Evaluation(as_list(eval_metrics), named_datasets(None, self.eval_dataset).values())
        self.open_loop, self.timing = OpenLoop(self), Timing(self.metrics.clock)
        self.add_callback(self.timing)
        if self.pop_callback(ProgressCallback):
            self.add_callback(BriefProgress)

    # Building the parts

    def _set_up_policy(self) -> None:
        args, model = self.args, self.model
        self.template = Template(self.processing_class, self.chat_template, self.chat_template_kwargs, self.tools)
        self.check_lengths(context_length(model.config))
        # TRL tells chats from text by any one of several columns.
        has_chats = self.train_dataset is not None and isinstance(next(iter(self.train_dataset)).get("prompt"), list)
        declared = getattr(model.config.get_text_config(), "eos_token_id", None)
        known = self.eos_token_ids, declared, self.template.end_of_turn_id() if has_chats else None
        stops = Stops.of(known, args.generation_kwargs or {}, self.template.tokenizer)
        self.eos_token_ids: list[int] = stops.ids
        if not self.use_vllm:
            self.generation_kwargs["eos_token_id"] = self.generation_config.eos_token_id = stops.ids

        if args.disable_dropout:
            disable_dropout(model)
        if args.cast_lm_head_to_fp32:  # TRL's own way misses adapters, and fails on most tied embeddings
            run_head_in_float32(model)
        self.scorer = self.new_scorer()
        self.sampler = self.new_sampler(stops)
        add_fast_scoring(model, self.temperature, ("log_probs", "entropy"), args.cast_lm_head_to_fp32)

    def _set_up_learning(self, ref_model: ModelSource | None) -> None:
        args = self.args
        self.reference = self.new_reference(ref_model) if args.beta else None
        self.ref_model: Model = self.reference and self.reference.model
        if args.sync_ref_model:
            self.add_callback(trl.SyncRefModelCallback(self.ref_model, self.accelerator))
        precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.accelerator.mixed_precision)
        for function in self.reward_funcs:
            if isinstance(function, ModelReward):
                function.model.to(self.engine.device)
                function.autocast_dtype = precision
        self.judge = Judge(args, self.metrics)
        self.reward_stats = self.judge.scale.scores
        self.minibatches = Minibatches(BatchPlan.of(args), reshuffles=self.has_token_advantages)
        self.checkpoints.parts += filter(None, (self.reference, self.judge, self.minibatches))

    def new_scorer(self) -> Scorer:
        args, model = self.args, self.model
        budget, autocast = args.token_budget(model.config), self.accelerator.autocast
        return Scorer(budget, is_fast(model), args.num_generations, self.aux_loss_enabled, autocast, self.image_inputs)

    def new_sampler(self, stops: Stops) -> Sampler:
        empty = skeleton(self.model) if self.engine.is_sharded else None
        settings = {} if self.use_vllm else self.generation_kwargs
        return Sampler(self.model, self.args, self.engine, settings, stops, NO_GRAD_ROOM * self.scorer.budget, empty)

    def new_reference(self, given: ModelSource | None) -> Reference:
        return self.companions.reference(given)

    def _new_source(self, arguments: Plain) -> Source:
        source = Demonstrations(self.complete, self.args, self.template, self.sampler.stops)
        if self.args.demo_ratio:
            if self.rollout_func or self.train_dataset is None:
                raise ValueError("`demo_ratio` needs a `train_dataset`, and sampling that no `rollout_func` replaces.")
            source.check(self.train_dataset)
        if not self.args.ray_producers:
            return source
        from .producer import ray_source  # which needs Ray

        return ray_source(self, source, arguments)

    def check_lengths(self, positions: int) -> None:
        self.positions = positions
        if not (self.rollout_func or self.environment_factories or self.template.reads_images):
            for name, dataset in named_datasets(self.train_dataset, self.eval_dataset).items():
                for placed in prompt_batches(dataset, name):
                    prompt_ids, _ = self.tokenize([prompt for _, prompt in placed])
                    check_room(placed, prompt_ids, positions, self.max_completion_length or 1)

    # A run

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        dataset, needed = self.train_dataset, self.args.generation_batch_size // self.num_generations
        if dataset is None:
            raise ValueError("`train()` needs a `train_dataset`. Without one, use `generate` and `step`.")
        if isinstance(dataset, Dataset) and len(dataset) < needed:
            raise ValueError(
                f"A rollout takes {needed} prompts, and the training dataset has {len(dataset)}. Lower "
                "`generation_batch_size` or `per_device_train_batch_size`, or raise `num_generations`."
            )
        try:
            return super().train(*args, **kwargs)
        finally:
            self.source.close()

    def begin_run(self, updates: int) -> None:
        """Called before the policy's optimiser is made and any checkpoint is loaded."""
        plan, taken = BatchPlan.of(self.args), self.state.global_step
        self.minibatches.start(plan, taken * plan.accumulation, plan.rollouts_for(taken))
        self.pacing.start(updates)
        self.clear_table()
        self.open_loop.is_open = False

    # From prompts to a rollout

    def complete(self, rows: list[Row], given: Given) -> list[Sample]:
        """Sample from the policy, except where tokens are `given`, and call the reward functions."""
        if self.template.reads_images:  # TRL tells chats from text by any one column, and a demonstration may be text
            rows = [{name: x for name, x in row.items() if name != DEMO_COLUMN} for row in rows]
        functions = self.reward_funcs, self.reward_func_names, self.reward_weights.tolist(), self.token_reward_funcs
        calls = RewardCalls(*functions, self.template, self.tokenize, self.eos_token_ids)
        self.sampler.given = {row: ids for row, ids in enumerate(given) if ids}
        samples = self.trl_samples(carrying_tools(rows), calls)
        return [replace(sample, is_demo=bool(ids)) for sample, ids in zip(samples, given, strict=True)]

    def roll_out(self, samples: list[Sample]) -> Rollout:
        """`make_rollout`, counted and logged."""
        learns, tokens = self.model.training, note_lengths(samples, self.metrics, self.engine.device)
        if learns:
            self.state.num_input_tokens_seen += tokens
            self.minibatches.rollouts += 1
        rollout = self.make_rollout(samples, learns)
        if learns:
            self.recorder.note(self.state.global_step, rollout)
        if self.log_completions:
            advantages = rollout.advantages
            if self.has_token_advantages:
                advantages = advantages.sum(dim=1) / rollout.mask.sum(dim=1).clamp(min=1)
            self.add_to_table(samples, advantages)
        return rollout

    def make_rollout(self, samples: list[Sample], learns: bool) -> Rollout:
        """The algorithm's way from samples to advantages. An evaluation `learns` nothing."""
        raise NotImplementedError

    def with_logps(self, rollout: Rollout, needs_old: bool, watch: Callable[[Scored], None] | None = None) -> Rollout:
        """`rollout` with the reference's log-probs, and the policy's if it `needs_old` ones and came without."""
        with self.metrics.clock.phase("scoring"):
            if watch or (needs_old and not rollout.is_stale):
                logps = self.scorer.logps(self.model, rollout, watch)
                rollout = rollout if rollout.is_stale else replace(rollout, old_logps=logps)
            return replace(rollout, ref_logps=self.scorer.logps(self.ref_model, rollout)) if self.reference else rollout

    def with_advantages(self, rollout: Rollout, advantages: Tensor) -> Rollout:
        apart = rollout.set_apart[:, None] & rollout.mask if self.has_token_advantages else rollout.set_apart
        return replace(rollout, advantages=advantages.masked_fill(apart, self.args.demo_advantage or 0.0))

    # Updates

    @property
    def plan(self) -> BatchPlan:
        return self.minibatches.plan if self.model.training else BatchPlan(ranks=self.args.world_size)

    def enter_training(self) -> None:
        self.model_wrapped.train()
        if hasattr(self.optimizer, "train"):  # a schedule-free one evaluates with other weights
            self.optimizer.train()

    def training_step(self, model: nn.Module, inputs: list[Row], num_items_in_batch: object = None) -> Tensor:
        """One micro-batch. The data loader repeats a rollout's rows for each of them."""
        self.enter_training()
        if self.minibatches.is_empty:
            self.minibatches.hold(self.roll_out(self.source.sample(inputs, self.minibatches.rollouts)))
        micro_batch = self.minibatches.current()
        parts = [] if self.pacing.is_paused else self.passes(micro_batch)
        if parts and self.scorer.packs and self.engine.is_alone:  # on the fast path, every weight gets a gradient
            reserve_for_update(getattr(self.optimizer, "optimizer", self.optimizer))
        loss = self.learn(model, parts, self.pacing.accepts_update)
        self._note_passes(parts)
        self.minibatches.advance()
        return loss

    def passes(self, batch: Rollout) -> list[Rollout]:
        return [replace(part, share=self.share(part, batch)) for part in self.scorer.passes(batch)]

    def share(self, part: Rollout, batch: Rollout) -> float:
        """How much a mean over `part` weighs in the mean over its micro-batch."""
        if self.loss_type in _AVERAGED_BY_ROW:
            return len(part) / len(batch)
        return float(part.mask.sum() / batch.mask.sum().clamp(min=1))

    def compute_loss(self, model: nn.Module, inputs: Rollout, *args: object, **kwargs: object) -> Tensor:
        """The loss of one pass."""
        return self.loss(inputs, self.scorer.score(model, inputs, with_router_loss=True))

    def loss(self, part: Rollout, scored: Scored) -> Tensor:
        """The algorithm's loss, from the policy's forward pass."""
        raise NotImplementedError

    def policy_loss(self, part: Rollout, scored: Scored, beta: float) -> Tensor:
        """TRL's surrogate or the user's own, TRL's entropy, router and KL terms, and the demonstrations' likelihood."""
        logps, plan = scored.logps, self.plan
        if self.policy_loss_func:
            loss = self.trl_loss(replace(part, advantages=torch.zeros_like(part.advantages)), scored, plan, beta)
            old_logps = logps.detach() if part.old_logps is None else part.old_logps
            losses = self.policy_loss_func(logps, old_logps, part.token_advantages, part.mask)
            loss = loss + checked_like(losses, part.mask, "policy_loss_func").sum() / plan.per_update(part.tokens)
        else:
            loss = self.trl_loss(part, scored, plan, beta)
        if self.args.demo_loss_coef:
            nll = -logps.where(part.mask & part.is_demo[:, None], 0.0).sum()
            loss = loss + self.args.demo_loss_coef * nll / plan.per_update(part.demo_tokens)
        return loss

    def _note_passes(self, parts: list[Rollout]) -> None:
        """TRL notes its metrics for each pass. Make them one entry, in which a pass counts by its tokens."""
        tokens = sum_over_ranks(torch.stack([part.mask.sum() for part in parts])).tolist() if parts else []
        for name, values in self.pop_trl_metrics().items():
            extreme = np.fmin if name.endswith("min") else np.fmax if name.endswith("max") else None
            weights = tokens if len(values) == len(tokens) and any(tokens) else None
            self.metrics.note(name, extreme.reduce(values) if extreme else np.average(values, weights=weights))

    def log(self, logs: dict[str, float | None], start_time: float | None = None) -> None:
        if self.model.training:
            logs |= self.timing.pop(self.state) | self._for_logs(self.metrics.pop())
        if self.log_completions and self.is_in_train and self.args.should_save:
            (self.outputs.folder.claim() / "completions").mkdir(exist_ok=True)
        super().log(logs, start_time)
        if self.log_completions and self.accelerator.is_main_process:
            self.print_table()

    def _for_logs(self, figures: dict[str, float]) -> dict[str, float | None]:
        """Trackers cannot take NaN."""
        count = {"num_tokens": self.state.num_input_tokens_seen} if "reward" in figures else {}
        return {name: None if math.isnan(x) else x for name, x in (figures | count).items()}

    # Evaluation

    @property
    def eval_samples(self) -> list[Row]:
        """The `prompt`, `completion` and `score` of each completion of the last evaluation."""
        return self.evaluation.samples

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        was_training = self.model.training
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self.model.train(was_training)

    def evaluation_loop(
        self, dataloader: torch.utils.data.DataLoader, *args: object, metric_key_prefix: str = "eval", **kwargs: object
    ) -> EvalLoopOutput:
        """It draws the same random numbers every time, and leaves training's alone."""
        self.evaluation.begin()
        self.clear_table()
        device = self.engine.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.args.seed + self.args.process_index)
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        count = len(dataloader.dataset) * self.num_generations_eval if has_length(dataloader.dataset) else None  # type: ignore[arg-type]
        figures = self._for_logs(self.evaluation.finish(count))
        output.metrics.update({f"{metric_key_prefix}_{name}": x for name, x in figures.items()})
        return output

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: list[Row], *args: object, **kwargs: object) -> tuple:
        with self.metrics.apart():
            samples = PolicySource(self.complete).sample(inputs, 0)
            rollout = self.roll_out(samples)
            loss = self.eval_loss(model, rollout)
            self.evaluation.add(inputs, samples, rollout.raw_scores, self.metrics.pop())
        return loss, None, None

    def eval_loss(self, model: nn.Module, rollout: Rollout) -> Tensor:
        parts = self.passes(rollout)
        loss = torch.stack([self.compute_loss(model, part) for part in parts]).sum()
        self._note_passes(parts)
        return loss

    # The open loop

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """Sample one turn for each of `prompts` (text or chats), as training would."""
        return self.open_loop.generate(prompts)

    def step(self, prompts: Sequence[Prompt], completions: Sequence, rewards: Sequence) -> dict[str, float]:
        """Learn from one rollout, with all its epochs and updates. Returns the means of its metrics.

        Args:
            prompts: Text or chats. For GRPO, each `num_generations` in a row are a group.
            completions: From `generate`, or token ids, or text, which gets a stop token.
            rewards: For each completion a number, `None` to leave it out, or for PPO a number for each token.
        """
        return self.open_loop.step(prompts, completions, rewards)

    def resume(self, checkpoint: str | bool | None = True) -> None:
        """Go on from a `checkpoint` folder, or the last one, with `generate` and `step`."""
        self.open_loop.open(checkpoint)

    def finish(self) -> None:
        """End as `train()` does: close the trackers, wait for pushes, and load the best checkpoint if asked."""
        self.open_loop.finish()


def _no_reward(**kwargs: object) -> None:
    raise ValueError("This trainer has no `reward_funcs`, so only `step` can give it rewards.")
