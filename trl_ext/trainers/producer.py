"""What each of Ray's producers runs: a trainer that samples and rewards, and never learns."""

import tempfile
from dataclasses import replace
from functools import partial

from datasets import Dataset
from torch import nn
from transformers import TrainerState

from ..data.cells import Row
from ..models.copying import skeleton
from ..rl.ray_source import Delivery, RaySource
from ..rl.rollout import Rollout
from ..rl.sources import Demonstrations, Given
from ..stateful import Plain
from .online import OnlineTrainer
from .ppo_config import PPOConfig

# The learner's settings and arguments that shape sampling and scoring.
_SETTINGS = """
    bf16 cache_implementation cast_lm_head_to_fp32 chat_template_kwargs cuda_graphs disable_dropout generation_kwargs
    max_completion_length max_tokens_per_pass max_tool_calling_iterations min_p num_generations pad_to_multiple_of
    repetition_penalty reward_weights temperature top_k top_p trust_remote_code
""".split()  # noqa: SIM905
_ARGUMENTS = ("reward_funcs", "tools", "environment_factory", "rollout_func")


def ray_source(learner: OnlineTrainer, demonstrations: Demonstrations, arguments: Plain) -> RaySource:
    arguments = {name: arguments.get(name) for name in _ARGUMENTS}
    arguments |= {"processing_class": learner.processing_class, "token_reward_funcs": learner.token_reward_funcs}
    if learner.environment_factories and learner.train_dataset:  # TRL looks at the columns
        arguments["train_dataset"] = Dataset.from_list([next(iter(learner.train_dataset))])
    return RaySource(
        learner.model,
        skeleton(learner.model),
        partial(_Produce, {name: getattr(learner.args, name) for name in _SETTINGS}, arguments),
        learner.args,
        demonstrations,
        learner.metrics,
        dataset=lambda: learner.train_dataset,
        state=lambda: learner.state,
    )


class _Produce:
    def __init__(self, settings: Plain, arguments: Plain, policy: nn.Module) -> None:
        self._folder, rows = tempfile.TemporaryDirectory(), settings["num_generations"]
        settings = settings | {"critic": "none", "beta": 0.0, "max_steps": 1, "per_device_train_batch_size": rows}
        self._trainer = OnlineTrainer(policy, args=PPOConfig(self._folder.name, **settings), **arguments)

    def __call__(self, rows: list[Row], given: Given, state: TrainerState, is_stale: bool) -> Delivery:
        trainer = self._trainer
        trainer.state = state
        trainer.model.train()
        samples = trainer.complete(rows, given)
        if is_stale:
            rollout = Rollout.of(samples, trainer.engine.device, trainer.pad_to_multiple_of or 1)
            logps = trainer.scorer.logps(trainer.model, rollout).tolist()
            samples = [
                replace(s, old_logps=row[: len(s.completion_ids)]) for s, row in zip(samples, logps, strict=True)
            ]
        # Any from a `rollout_func` lie on this process's device.
        return [replace(sample, sampling_logps=None) for sample in samples], trainer.metrics.pop()
