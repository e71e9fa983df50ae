"""Log-probabilities and losses from an output layer that is more than a matrix, and so has to be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..rounding import slices

T = TypeVar("T")
Wanted = tuple[str, ...]  # names among `lm_head.STATISTICS`
# A block of this many logits makes a quick matrix product.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**24, 2**27


def tokens_per_block(words: int, device: torch.device, cpu_logits: int | None = None) -> int:
    return max(((cpu_logits or _CPU_LOGITS) if device.type == "cpu" else _ACCELERATOR_LOGITS) // words, 1)


@dataclass
class CalledHead:
    """Stands in for an `LMHead`.

    Attributes:
        logits: Maps the (N, H) states of some tokens to their float32 logits.
        words: The size of the vocabulary, or `None` if all tokens must go through in one call.
    """

    logits: Callable[[Tensor], Tensor]
    words: int | None

    def fixed(self, rows: int) -> Callable[[Tensor], Tensor]:
        return self.logits

    def map_blocks(self, hidden: Tensor, reduce: Callable[[Tensor, slice], T]) -> list[T]:
        """`reduce(logits, block)` for each block of tokens. The backward pass makes each block's logits again."""

        def run(states: Tensor, block: slice) -> T:
            logits = self.logits(states)
            with torch.autocast(logits.device.type, enabled=False):
                return reduce(logits, block)

        if self.words is None or len(hidden) <= (size := tokens_per_block(self.words, hidden.device)):
            return [run(hidden, slice(None))]
        blocks = zip(hidden.split(size), slices(len(hidden), size), strict=True)
        return [checkpoint(run, states, block, use_reentrant=False) for states, block in blocks]

    def statistics(
        self, hidden: Tensor, targets: Tensor, temperature: float, wanted: Wanted, support: Tensor | None = None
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
