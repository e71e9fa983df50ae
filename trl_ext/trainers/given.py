"""Rollouts that were sampled and rewarded elsewhere: by the user's own loop, or by another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from trl.data_utils import prepare_multimodal_messages
from trl.trainer.utils import pad

from ..data.chats import joined, template_options
from ..overrides import replaced
from ..rl.batch import Batch
from .sampling import FastSampling


@dataclass
class Sample:
    """One completion, with all that a trainer would otherwise work out by sampling and rewarding it."""

    prompt_ids: list[int]
    completion_ids: list[int]
    rewards: list[Any]  # what each reward function returned
    tool_mask: list[int] | None = None
    images: list[Any] | None = None
    logps: list[float] | None = None  # under the policy that sampled, if that may not be the present one
    is_demo: bool = False


class GivenRollouts(FastSampling):
    """Runs TRL's rollout on given samples, so that they are padded, scored and logged like any others."""

    token_reward_funcs: list[Any]
    _given: list[Sample] | None = None

    @contextmanager
    def _giving(self, samples: list[Sample]) -> Iterator[None]:
        """Within the block, the rollout is made of `samples`."""
        lookups = [lambda column=column, **_: column for column in zip(*(s.rewards for s in samples), strict=True)]
        per_token = [
            ours for ours, theirs in zip(lookups, self.reward_funcs, strict=True) if theirs in self.token_reward_funcs
        ]
        rollout = {
            "prompt_ids": [sample.prompt_ids for sample in samples],
            "completion_ids": [sample.completion_ids for sample in samples],
            "logprobs": None,
            "env_mask": [sample.tool_mask for sample in samples] if samples[0].tool_mask else None,
        }
        with replaced(
            self,
            _given=samples,
            rollout_func=lambda *_: rollout,
            reward_funcs=lookups,
            token_reward_funcs=per_token,
            tools=[],
            environment_factories=None,
            environments=None,
            use_vllm=False,
        ):
            yield

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        if not self._given or self._given[0].logps is None:
            return super()._generate_and_score_completions(inputs)
        rows = [torch.tensor(sample.logps) for sample in self._given]
        logps = pad(rows, pad_to_multiple_of=self.pad_to_multiple_of).to(self.accelerator.device)
        score = self._get_per_token_logps_and_entropies

        def score_reference_only(model: Any, *args: Any, **kwargs: Any) -> Any:
            return (logps, None, None) if model is self.model else score(model, *args, **kwargs)

        with replaced(self, _get_per_token_logps_and_entropies=score_reference_only):
            batch = super()._generate_and_score_completions(inputs)
        return batch | {"old_per_token_logps": logps, "is_stale": torch.tensor(True)}

    def _generate(self, prompts: list[Any]) -> Any:
        *results, images = super()._generate(prompts)
        if self._given and any(sample.images for sample in self._given):
            images = [sample.images for sample in self._given]
        return *results, images

    def _finished_ids(self, prompt: Any, completion: Any, where: str) -> list[int]:
        """The tokens by which the policy would write `completion` (text or one message) after `prompt`, and stop."""
        if isinstance(completion, str) and not isinstance(prompt, str):
            completion = [{"role": "assistant", "content": completion}]
        is_chat = isinstance(completion, list) and not isinstance(prompt, str)
        if not isinstance(completion, str) and not (is_chat and [_role(m) for m in completion] == ["assistant"]):
            raise ValueError(
                f"{where} has the completion {completion!r:.200}. It must be text, or for a chat one assistant message."
            )
        start, whole = prompt, joined(prompt, completion)
        if is_chat:
            options = template_options(start)
            start, whole = self._rendered(start, **options), self._rendered(whole, tools=options.get("tools"))
        if not whole.startswith(start):
            raise ValueError(f"{where}: the chat template writes a finished turn otherwise than it prompts for one.")
        encode = self._tokenizer.encode
        start_ids, ids = (encode(text, add_special_tokens=False) for text in (start, whole))
        # The prompt's last token may merge with the completion's first.
        is_split = ids[: len(start_ids)] == start_ids
        ids = ids[len(start_ids) :] if is_split else encode(whole[len(start) :], add_special_tokens=False)
        stops = [index for index, token in enumerate(ids) if token in self.eos_token_ids]
        return ids[: stops[0] + 1] if stops else [*ids, self.eos_token_ids[0]]

    def _rendered(self, messages: list[Any], **options: Any) -> str:
        if self._is_vlm:  # the images play no part in how a turn is written
            parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
            blanks = [None for part in parts if part["type"] == "image" and "image" not in part]
            messages = prepare_multimodal_messages(messages, blanks)
        return self.processing_class.apply_chat_template(
            messages,
            chat_template=self.chat_template,
            tokenize=False,
            **self.chat_template_kwargs | options,
        )


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None
