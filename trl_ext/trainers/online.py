"""What PPO and GRPO share: prompts in, sampled and scored completions out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import ProgressCallback
from trl import SyncRefModelCallback

from ..fast.scoring import add_fast_scoring, is_fast
from ..hardware import tokens_per_pass
from ..models.backbone import context_length
from ..models.copying import skeleton
from ..models.preparation import disable_dropout, run_head_in_float32
from ..overrides import replaced
from ..rl.batch import Batch, policy_mask
from .added_losses import AddedLosses
from .base import BaseTrainer
from .checkpoints import WholeCheckpoints
from .clock import PhaseClock
from .completions_table import print_completions
from .evaluation import Evaluation
from .online_config import OnlineConfig
from .open_loop import OpenLoop
from .opening import allowing_adapters, load_processor, open_policy
from .produced import ProducedRollouts
from .progress import BriefProgress
from .prompts import carrying_tools, check_chat_template, check_lengths, check_prompts, named_datasets
from .reference import Reference
from .reward_sources import as_functions, as_list, check_references

_SURROGATE_SETTINGS = (
    "loss_type",
    "epsilon",
    "epsilon_high",
    "delta",
    "importance_sampling_level",
    "top_entropy_quantile",
    "off_policy_mask_threshold",
    "use_vllm",
)


class OnlineTrainer(WholeCheckpoints, Evaluation, AddedLosses, OpenLoop, ProducedRollouts, BaseTrainer):
    """`trl.GRPOTrainer` on the fast path, with checked rewards, an exact reference and exact resumes.

    Args:
        ref_model: The reference for the KL, as an id, path or model. By default, the policy as it is now.
        token_reward_funcs: For PPO, reward functions that return a number for each token of each completion.
        policy_loss_func: `(logps, old_logps, advantages, mask) -> losses`, each (B, T), in the place of the clipped
            surrogate.
        eval_metrics: Metrics of the `evaluate` library to report on evaluation's completions: names, loaded metrics or
            `MetricReward`s.
    """

    takes_token_rewards = False
    _changed_by_a_step: tuple[str, ...] = ("_step", "_rollout", "rollouts_made", "beta")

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
        token_reward_funcs: Any = None,
        policy_loss_func: Any = None,
        eval_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        self.token_reward_funcs, self.policy_loss_func = as_list(token_reward_funcs), policy_loss_func
        if self.token_reward_funcs and not self.takes_token_rewards:
            raise ValueError("`token_reward_funcs` need PPO: GRPO has one advantage for each completion.")
        if policy_loss_func and (unused := args.changed(*_SURROGATE_SETTINGS)):
            raise ValueError(f"{unused} shape the loss that `policy_loss_func` takes the place of.")
        datasets = {} if kwargs.get("environment_factory") else named_datasets(train_dataset, eval_dataset)
        kwargs["processing_class"] = processing_class
        model = open_policy(model, args, kwargs)
        for name, dataset in datasets.items():
            check_prompts(dataset, name)
            check_chat_template(dataset, name, lambda: kwargs["processing_class"] or load_processor(model, args))
        functions = as_functions(reward_funcs, reward_processing_classes, args)
        check_references(functions, datasets)
        self.producer_arguments = {name: kwargs.get(name) for name in ("tools", "environment_factory", "rollout_func")}
        self.producer_arguments |= {"reward_funcs": functions, "token_reward_funcs": self.token_reward_funcs}
        functions = functions + self.token_reward_funcs
        weights = args.reward_weights and [*args.reward_weights, *[1.0] * len(self.token_reward_funcs)]
        # TRL insists on prompts and rewards, which an open loop brings itself.
        is_open = train_dataset is None and not kwargs.get("environment_factory")
        if is_open:
            functions, train_dataset = functions or [_no_reward], Dataset.from_dict({"prompt": [""]})
        # TRL would reload the reference from the policy's path, and so miss any change made in memory.
        # Its `generate` cannot honour stop strings, and it would take a completion that one ended for a cut-off one.
        sampling = {name: x for name, x in (args.generation_kwargs or {}).items() if name != "stop_strings"}
        ours = dict.fromkeys(("sync_ref_model", "mask_truncated_completions", "cast_lm_head_to_fp32"), False)
        with (
            replaced(args, **ours, beta=0.0, reward_weights=weights, generation_kwargs=sampling or None),
            allowing_adapters(),
        ):
            super().__init__(model, functions, args, train_dataset, eval_dataset, **kwargs)
        self.train_dataset: Any = None if is_open else self.train_dataset
        self.check_engine(self._name)
        self.beta = args.beta
        self._find_stop_tokens(getattr(self.model.config.get_text_config(), "eos_token_id", None))
        self._check_lengths(context_length(self.model.config))

        if args.disable_dropout:
            disable_dropout(self.model)
        if args.cast_lm_head_to_fp32:  # TRL's own way misses adapters, and fails on most tied embeddings
            run_head_in_float32(self.model)
        self.skeleton = skeleton(self.model) if self.is_sharded or args.ray_producers else None
        self.is_fast = is_fast(self.model)
        self._check_cuda_graphs()
        self.tokens_per_pass = args.max_tokens_per_pass or tokens_per_pass(
            self.model.config, self.accelerator.device, bool(args.activation_checkpointing), args.trained_models
        )
        add_fast_scoring(self.model, self.temperature, ("log_probs", "entropy"), args.cast_lm_head_to_fp32)
        self._set_up_reference(ref_model)
        self._set_up_rewards()
        self._set_up_metrics(as_list(eval_metrics))
        self._check_demonstrations()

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
        if self.args.sync_ref_model and (isinstance(self.model, PeftModel) or self.is_sharded):
            raise ValueError("`sync_ref_model` needs a full model that is not sharded, and not an adapter.")
        self.reference = Reference(self, ref_model) if self.beta else None
        self.ref_model = self.reference and self.reference.model
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(carrying_tools(inputs))
        self.rollouts_made += self.model.training
        return batch

    def _note_advantages(self, batch: Batch) -> None:
        """Keep some for the report, and put them in the place of those that TRL noted for `log_completions`."""
        if self.model.training:
            self.recorder.note(self.state.global_step, batch)
        advantages = batch["advantages"]
        if advantages.dim() > 1:
            advantages = advantages.sum(dim=1) / policy_mask(batch).sum(dim=1).clamp(min=1)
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
        if self.log_completions and self.is_in_train and self.args.should_save:
            (self.folder.claim() / "completions").mkdir(exist_ok=True)
        with replaced(self, num_completions_to_print=0):
            super().log(logs, start_time)
        if self.log_completions and self.accelerator.is_main_process:
            print_completions(self._logs, self.state.global_step, self.num_completions_to_print)

    def _start_timing(self) -> None:
        self.clock.seconds.clear()
        self._last_timed = (self.state.global_step, self.state.num_input_tokens_seen)

    def _prepare_for_training(self, max_steps: int, *args: Any) -> Any:
        self._step, self._rollout = self.state.global_step * self.args.gradient_accumulation_steps, None
        self._loop, self.rollouts_made = None, self._rollouts_begun
        self._start_timing()
        return super()._prepare_for_training(max_steps, *args)

    @property
    def _rollouts_begun(self) -> int:
        return -(-self._step // (self.args.steps_per_generation * self.num_iterations))

    def _bookmark(self) -> Callable[[], None]:
        rewind_the_rest, scale = super()._bookmark(), self.reward_scale.state()
        values = {name: getattr(self, name) for name in self._changed_by_a_step}

        def rewind() -> None:
            rewind_the_rest()
            self.reward_scale.load(scale)
            for name, value in values.items():
                setattr(self, name, value)

        return rewind

    def _save_state(self, folder: Path) -> dict[str, Any]:
        if self.reference:
            self.reference.save(folder)
        # With the rollout in hand, a run resumes exactly between any two updates. One with images is sampled again.
        if self._step_in_rollout and self._rollout and "images" not in self._rollout:
            save_file({name: x.contiguous() for name, x in self._rollout.items()}, self._rollout_file(folder))
        return {"micro_batches": self._step, "rollouts": self.rollouts_made, "reward_scale": self.reward_scale.state()}

    def _load_state(self, folder: Path, state: dict[str, Any]) -> None:
        if self.reference:
            self.reference.load(folder)
        if self._rollout_file(folder).exists():
            self._rollout = send_to_device(load_file(self._rollout_file(folder)), self.accelerator.device)
        accumulated = self.args.gradient_accumulation_steps
        before = self._resumed.settings.get("gradient_accumulation_steps", accumulated)
        self._step = state["micro_batches"] * accumulated // before
        samples_again = self._step_in_rollout and self._rollout is None
        self.rollouts_made = state.get("rollouts", self._rollouts_begun) - bool(samples_again)
        self.reward_scale.load(state["reward_scale"])

    def _rollout_file(self, folder: Path) -> Path:
        return folder / f"rollout_{self.accelerator.process_index}_of_{self.accelerator.num_processes}.safetensors"


def _no_reward(**kwargs: Any) -> None:
    raise ValueError("This trainer has no `reward_funcs`, so only `step` can give it rewards.")
