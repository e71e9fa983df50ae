"""The records that pass between the stages: `Sample`s from a source, and the `Rollout` that they are padded into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from trl.trainer.utils import pad

from ..data.prompts import Prompt
from ..fast.packing import by_shared_prefix, unpadded_rows
from ..rounding import round_up

# In TRL's loss, and so in checkpoints too.
_TRL_NAMES = {
    "old_logps": "old_per_token_logps",
    "ref_logps": "ref_per_token_logps",
    "sampling_logps": "sampling_per_token_logps",
    "tokens": "num_items_in_batch",
    "judged_tokens": "critic_tokens",
}


class Reward(NamedTuple):
    """What one reward function made of a completion: a score, a number for each token, or nothing."""

    value: float | list[float] | None
    name: str = ""
    weight: float = 1.0

    @property
    def total(self) -> float:
        return math.nan if self.value is None else sum(self.value) if isinstance(self.value, list) else self.value


@dataclass
class Sample:
    """One completion and its rewards."""

    prompt_ids: list[int]
    completion_ids: list[int]
    rewards: list[Reward]
    is_truncated: bool = False  # no stop token or stop string ended it
    is_demo: bool = False
    tool_mask: Sequence[int] | None = None  # 0 on tokens that the policy did not write
    images: list[object] | None = None
    old_logps: Sequence[float] | None = None  # under the policy that sampled, if that may not be the present one
    sampling_logps: Tensor | None = None  # these two are vLLM's
    sampling_mask: Tensor | None = None
    prompt: Prompt = ""  # these two are for logs and evaluation
    completion: Prompt = ""


@dataclass(frozen=True)
class Rollout:
    """B rows, with prompts padded on the left and completions on the right, to T tokens."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor  # (B, T)
    completion_mask: Tensor  # (B, T), all 0 in a row that is left out
    row: Tensor  # (B,), the order in which the rows were sampled
    truncated: Tensor  # (B,)
    is_demo: Tensor  # (B,)
    # The stages fill these in. Until then they are 0.
    raw_scores: Tensor  # (B,), before normalisation
    rewards: Tensor  # (B, T)
    advantages: Tensor  # (B, T), or (B,) in GRPO
    # Only some runs have these. They are (B, T), and as in `Sample`.
    old_logps: Tensor | None = None
    ref_logps: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    tool_mask: Tensor | None = None
    sampling_logps: Tensor | None = None
    sampling_mask: Tensor | None = None
    images: list[list[object] | None] | None = None
    # The judge's counts over the whole rollout and all ranks: of `mask`, `judged_mask` and demonstrations.
    tokens: int = 0
    judged_tokens: int = 0
    demo_tokens: int = 0
    is_stale: bool = False  # whether `old_logps` came with the samples
    multiple_of: int = 1  # of which both widths are a multiple
    share: float = 1.0  # in a pass: how much a mean over these rows weighs in the mean over their micro-batch

    @classmethod
    def of(cls, samples: list[Sample], device: torch.device | str = "cpu", multiple_of: int = 1) -> Self:
        for row, sample in enumerate(samples):
            if not (sample.prompt_ids and sample.completion_ids):
                raise ValueError(f"Row {row} has an empty prompt or completion. Each needs at least one token.")

        def padded(name: str, value: int = 0, side: str = "right") -> Tensor | None:
            rows = [getattr(sample, name) for sample in samples]
            return None if rows[0] is None else pad([*map(torch.as_tensor, rows)], value, side, multiple_of).to(device)

        prompt_ids, completion_ids = padded("prompt_ids", -1, "left"), padded("completion_ids", -1)
        assert prompt_ids is not None and completion_ids is not None
        tensors = {
            "prompt_ids": prompt_ids.clamp(min=0),
            "prompt_mask": (prompt_ids >= 0).long(),
            "completion_ids": completion_ids.clamp(min=0),
            "completion_mask": (completion_ids >= 0).long(),
            "truncated": torch.tensor([sample.is_truncated for sample in samples], device=device),
            "is_demo": torch.tensor([sample.is_demo for sample in samples], device=device),
        }
        return replace(
            cls.from_dict(tensors),
            old_logps=padded("old_logps"),
            tool_mask=padded("tool_mask", 1),
            sampling_logps=padded("sampling_logps"),
            sampling_mask=padded("sampling_mask", -1),
            images=[sample.images for sample in samples] if any(sample.images for sample in samples) else None,
            is_stale=samples[0].old_logps is not None,
            multiple_of=multiple_of,
        )

    @classmethod
    def from_dict(cls, tensors: dict[str, Tensor]) -> Self:
        """From the tensors of `to_dict`. Only the ids and their masks are needed."""
        zeros = torch.zeros_like(tensors["completion_ids"], dtype=torch.float32)
        values: dict[str, Any] = {"rewards": zeros.clone(), "advantages": zeros.clone()}
        values |= dict.fromkeys(("truncated", "is_demo"), zeros[:, 0].bool())
        values |= {"row": torch.arange(len(zeros), device=zeros.device), "raw_scores": zeros[:, 0]}
        for name in (entry.name for entry in fields(cls)):
            if (x := tensors.get(_TRL_NAMES.get(name, name))) is not None:
                values[name] = x if x.dim() else x.item()
        values.setdefault("judged_tokens", values.get("tokens", 0))
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, under TRL's names."""
        return {_TRL_NAMES.get(name, name): x for name, x in vars(self).items() if x is not None}

    def __len__(self) -> int:
        return len(self.row)

    @property
    def width(self) -> int:
        return self.completion_ids.size(1)

    @property
    def mask(self) -> Tensor:
        """(B, T), true on the tokens that the policy chose: neither padding nor tool output."""
        mask = self.completion_mask.bool()
        return mask if self.tool_mask is None else mask & self.tool_mask.bool()

    @property
    def set_apart(self) -> Tensor:
        """(B,), true on demonstrations if they get `demo_advantage`, and so do not count as judged."""
        return self.is_demo & (self.judged_tokens < self.tokens)

    @property
    def judged_mask(self) -> Tensor:
        """(B, T), true on the policy's tokens whose advantages come from rewards."""
        return self.mask & ~self.set_apart[:, None]

    @property
    def token_advantages(self) -> Tensor:
        return self.advantages.view(len(self), -1).expand_as(self.completion_ids)

    def whole_rows(self) -> tuple[Tensor, Tensor]:
        """The `input_ids` and `attention_mask` of prompt plus completion."""
        input_ids = torch.cat([self.prompt_ids, self.completion_ids], dim=1)
        return input_ids, torch.cat([self.prompt_mask, self.completion_mask], dim=1)

    def token_rows(self) -> list[np.ndarray]:
        return unpadded_rows(*self.whole_rows())

    def take(self, rows: Sequence[int]) -> Self:
        rows = list(rows)
        taken: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **taken, images=self.images and [self.images[row] for row in rows])

    def trimmed(self) -> Self:
        """Without the columns that are padding in every row."""
        prompt_width, width = (
            round_up(max(int(mask.sum(dim=1).max()), 1), self.multiple_of)
            for mask in (self.prompt_mask, self.completion_mask)
        )
        cut: dict[str, Any] = {
            name: x[:, -prompt_width:] if name.startswith("prompt_") else x[:, :width]
            for name, x in vars(self).items()
            if isinstance(x, Tensor) and x.dim() > 1
        }
        return replace(self, **cut)

    def shuffled(self, parts: int) -> Self:
        """In random order, except that within each of so many `parts`, rows that begin alike lie together."""
        rows, order = self.token_rows(), []
        for part in np.array_split(torch.randperm(len(rows)).numpy(), parts):
            order += [int(part[index]) for index, _ in by_shared_prefix([rows[row] for row in part])]
        return self.take(order)
