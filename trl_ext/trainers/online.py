"""What PPO and GRPO share: prompts in, sampled and scored completions out."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import ProgressCallback
from trl import SyncRefModelCallback

from ..hardware import tokens_per_pass
from ..models.backbone import context_length
from ..models.preparation import disable_dropout
from ..overrides import replaced
from ..rewards import ModelReward, RunningMeanStd
from ..rewards.checks import checked
from ..rewards.shaping import normalize_scores, total_scores
from ..rollout.batch import Batch, policy_mask
from ..rollout.scoring import add_fast_scoring, is_fast
from .base import BaseTrainer
from .checkpoints import WholeCheckpoints
from .clock import PhaseClock
from .evaluation import Evaluation
from .minibatches import Minibatches
from .online_config import OnlineConfig
from .opening import load_processor, loading_options, open_policy
from .progress import BriefProgress
from .prompts import check_chat_template, check_lengths, check_prompts, named_datasets
from .reference import Reference
from .sampling import FastSampling


class OnlineTrainer(WholeCheckpoints, Evaluation, Minibatches, FastSampling, BaseTrainer):
    """`trl.GRPOTrainer` on the fast path, with checked rewards, an exact reference and exact resumes.

    Attributes:
        reward_stats: The running statistics of the scores.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: OnlineConfig,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *,
        ref_model: Any = None,
        **kwargs: Any,
    ) -> None:
        datasets = {} if kwargs.get("environment_factory") else named_datasets(train_dataset, eval_dataset)
        kwargs["processing_class"] = processing_class
        model = open_policy(model, args, kwargs)
        for name, dataset in datasets.items():
            check_prompts(dataset, name)
            check_chat_template(dataset, name, lambda: kwargs["processing_class"] or load_processor(model, args))
        reward_funcs = _as_functions(reward_funcs, reward_processing_classes, args)
        # TRL would reload the reference from the policy's path, and so miss any change made in memory.
        with replaced(args, beta=0.0, sync_ref_model=False):
            super().__init__(model, reward_funcs, args, train_dataset, eval_dataset, **kwargs)
        if self.is_sharded:
            raise ValueError(f"{self._name} runs in one process or under DDP, not under FSDP or DeepSpeed.")
        self.beta = args.beta
        self._find_stop_tokens(getattr(self.model.config.get_text_config(), "eos_token_id", None))
        self._check_lengths(context_length(self.model.config))

        if args.disable_dropout:
            disable_dropout(self.model)
        self.is_fast = is_fast(self.model)
        self.tokens_per_pass = args.max_tokens_per_pass or tokens_per_pass(
            self.model.config, self.accelerator.device, bool(args.activation_checkpointing), args.trained_models
        )
        add_fast_scoring(self.model, self.temperature, ("log_probs", "entropy"), args.cast_lm_head_to_fp32)
        self._set_up_reference(ref_model)
        self._set_up_rewards()

        self.eval_samples = []
        self.clock = PhaseClock()
        self.add_callback(self.clock)
        if self.pop_callback(ProgressCallback):
            self.add_callback(BriefProgress)

    def _check_lengths(self, positions: int) -> None:
        self.positions = positions
        if not (self.rollout_func or self.environment_factories or self._is_vlm):
            for name, dataset in named_datasets(self.train_dataset, self.eval_dataset).items():
                check_lengths(dataset, name, self._tokenize_prompts)

    def _set_up_reference(self, ref_model: Any) -> None:
        if self.beta == 0 and (ref_model is not None or self.args.sync_ref_model):
            raise ValueError("With `beta=0` there is no reference, so `ref_model` and `sync_ref_model` have no effect.")
        if self.args.sync_ref_model and isinstance(self.model, PeftModel):
            raise ValueError("`sync_ref_model` needs a full model, not an adapter.")
        self.reference = Reference(self, ref_model) if self.beta else None
        self.ref_model = self.reference and self.reference.model
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    def _set_up_rewards(self) -> None:
        for function in self.reward_funcs:
            if isinstance(function, ModelReward):
                function.model.to(self.accelerator.device)
                function.autocast = self.accelerator.autocast
        self.reward_stats = RunningMeanStd()

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids: list[list[int]]
    ) -> Tensor:
        """TRL's rewards for all ranks' completions. Their scores are left in `self._scores`."""
        functions = [checked(*pair) for pair in zip(self.reward_funcs, self.reward_func_names, strict=True)]
        with self.clock.phase("rewards"), replaced(self, reward_funcs=functions):
            rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        truncated = [not ids or ids[-1] not in self.eos_token_ids for ids in completion_ids]
        self._truncated = torch.tensor(truncated, device=rewards.device)
        all_truncated, weights = self.accelerator.gather(self._truncated), self.reward_weights.to(rewards.device)
        self._scores = total_scores(rewards, weights, all_truncated, self.args.missing_eos_penalty)
        if not self.model.training:
            rows = zip(gather_object(prompts), gather_object(completions), self._scores.tolist(), strict=True)
            self.eval_samples += [dict(zip(("prompt", "completion", "score"), row, strict=True)) for row in rows]
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        """TRL's rollout, plus each row's normalised score (`scores`) and whether it was cut off (`truncated`)."""
        batch = super()._generate_and_score_completions(inputs)
        self._record("objective/scores", self._scores.nanmean())
        method, clip = self.args.reward_normalization, self.args.reward_clip
        self._scores = normalize_scores(self._scores, method, self.reward_stats, self.model.training, clip)
        scores = self._own_rows(self._scores)
        batch["completion_mask"] = batch["completion_mask"] * ~scores.isnan()[:, None]
        batch["num_items_in_batch"] = self._sum_over_ranks(policy_mask(batch).sum())
        return batch | {"scores": scores.nan_to_num(), "truncated": self._truncated}

    def _own_rows(self, gathered: Tensor) -> Tensor:
        return gathered.chunk(self.accelerator.num_processes)[self.accelerator.process_index]

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.accelerator.reduce(x, "sum")

    def _record(self, name: str, value: Tensor | float) -> None:
        self._metrics[self._mode][name].append(float(value))

    def _show_advantages(self, advantages: Tensor) -> None:
        """Put ours in the place of the advantages that TRL has just noted for `log_completions`."""
        shown, ours = self._logs["advantages"], self.accelerator.gather(advantages).tolist()
        for _ in range(min(len(shown), len(ours))):
            shown.pop()
        shown.extend(ours)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.model.training and (seconds := self.clock.seconds):
            steps = max(self.state.global_step - self._last_timed[0], 1)
            logs.update({f"time/{phase}": total / steps for phase, total in seconds.items()})
            logs["tokens_per_second"] = (self.state.num_input_tokens_seen - self._last_timed[1]) / sum(seconds.values())
            self._start_timing()
        super().log(logs, start_time)

    def _start_timing(self) -> None:
        self.clock.seconds.clear()
        self._last_timed = (self.state.global_step, self.state.num_input_tokens_seen)

    def _prepare_for_training(self, max_steps: int, *args: Any) -> Any:
        self._step, self._rollout = self.state.global_step * self.args.gradient_accumulation_steps, None
        self._start_timing()
        return super()._prepare_for_training(max_steps, *args)

    def _save_state(self, folder: Path) -> dict[str, Any]:
        if self.reference:
            self.reference.save(folder)
        # With the rollout in hand, a run resumes exactly between any two updates. One with images is sampled again.
        if self._step_in_rollout and self._rollout and "images" not in self._rollout:
            save_file({name: x.contiguous() for name, x in self._rollout.items()}, self._rollout_file(folder))
        statistics = {name: x.item() for name, x in self.reward_stats.state_dict().items()}
        return {"micro_batches": self._step, "reward_stats": statistics}

    def _load_state(self, folder: Path, state: dict[str, Any]) -> None:
        if self.reference:
            self.reference.load(folder)
        if self._rollout_file(folder).exists():
            self._rollout = send_to_device(load_file(self._rollout_file(folder)), self.accelerator.device)
        self._step = state["micro_batches"]
        statistics = {name: torch.tensor(x, dtype=torch.float64) for name, x in state["reward_stats"].items()}
        self.reward_stats.load_state_dict(statistics)

    def _rollout_file(self, folder: Path) -> Path:
        return folder / f"rollout_{self.accelerator.process_index}_of_{self.accelerator.num_processes}.safetensors"


def _as_functions(reward_funcs: Any, tokenizers: Any, args: OnlineConfig) -> list[Any]:
    """The reward sources as a new list, in which each model or id has become a `ModelReward`."""
    sources = [] if reward_funcs is None else reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] * len(sources)
    if len(tokenizers) != len(sources):
        raise ValueError(f"There are {len(tokenizers)} `reward_processing_classes` for {len(sources)} `reward_funcs`.")
    options = {"chat_template_kwargs": args.chat_template_kwargs, **loading_options(args, other_model=True)}
    return [
        ModelReward(source, tokenizer=tokenizer, **options) if isinstance(source, str | nn.Module) else source
        for source, tokenizer in zip(sources, tokenizers, strict=True)
    ]
