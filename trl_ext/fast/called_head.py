"""Log-probabilities and losses from an output layer that is more than a matrix, and so has to be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")
_LOGITS_AT_ONCE = {"cpu": 2**24}
_ACCELERATOR_LOGITS_AT_ONCE = 2**27


@dataclass
class CalledHead:
    """Stands in for an `LMHead`.

    Attributes:
        logits: Maps the (N, H) states of some tokens to their float32 logits.
        words: The size of the vocabulary, or `None` if all tokens must go through in one call.
    """

    logits: Callable[[Tensor], Tensor]
    words: int | None

    @classmethod
    def after(cls, logits: Tensor) -> "CalledHead":
        """The head for states that are a model's `logits` already."""
        return cls(Tensor.float, logits.size(-1))

    def fixed(self, rows: int) -> Callable[[Tensor], Tensor]:
        return self.logits

    def map_blocks(self, hidden: Tensor, reduce: Callable[[Tensor, slice], T]) -> list[T]:
        """`reduce(logits, block)` for each block of tokens. The backward pass makes each block's logits again."""

        def run(states: Tensor, block: slice) -> T:
            logits = self.logits(states)
            with torch.autocast(logits.device.type, enabled=False):
                return reduce(logits, block)

        limit = _LOGITS_AT_ONCE.get(hidden.device.type, _ACCELERATOR_LOGITS_AT_ONCE)
        if self.words is None or len(hidden) <= (size := max(limit // self.words, 1)):
            return [run(hidden, slice(None))]
        return [
            checkpoint(run, states, slice(index * size, (index + 1) * size), use_reentrant=False)
            for index, states in enumerate(hidden.split(size))
        ]

    def statistics(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        wanted: tuple[str, ...],
        support: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """As `LMHead.statistics`. With (N, K) `support` ids, padded with -1, log-probs are normalised over those."""

        def reduce(logits: Tensor, block: slice) -> dict[str, Tensor]:
            logits = logits / temperature
            logps = logits.log_softmax(dim=1)
            results = {"log_probs": logps.gather(1, targets[block, None])[:, 0]}
            if support is not None:
                supported = logps.gather(1, support[block].clamp(min=0)).masked_fill(support[block] < 0, -torch.inf)
                results["log_probs"] = results["log_probs"] - supported.logsumexp(dim=1)
            if "entropy" in wanted:  # a model may rule words out with -inf
                results["entropy"] = -(logps.exp() * logps.nan_to_num(neginf=0.0)).sum(dim=1)
            if "log_sum_sq_probs" in wanted:
                results["log_sum_sq_probs"] = (2 * logps.detach()).logsumexp(dim=1)
            if "mean_logits" in wanted:
                results["mean_logits"] = logits.detach().mean(dim=1)
            if "is_top1" in wanted:
                results["is_top1"] = logits.argmax(dim=1) == targets[block]
            return results

        blocks = self.map_blocks(hidden, reduce)
        return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
