"""Next-token loss with extra weight on critical tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100


def predicted(labels: Tensor, *logits: Tensor) -> tuple[Tensor, ...]:
    """The (N,) labels that count, and from each of `logits` the (N, V) rows that predict them."""
    mask = labels[..., 1:] != IGNORED
    return labels[..., 1:][mask], *(x[..., :-1, :][mask] for x in logits)


def token_weights(targets: Tensor, critical_tokens: Sequence[int] | None, critical_alpha: float) -> Tensor:
    """`critical_alpha` on critical tokens, 0 on ignored ones, and 1 elsewhere."""
    critical = torch.as_tensor([] if critical_tokens is None else critical_tokens).to(targets)
    return torch.where(torch.isin(targets, critical), float(critical_alpha), 1.0) * (targets != IGNORED)


def mean_weight(weight: Tensor, tokens: Tensor | int) -> Tensor:
    """The total `weight` of some tokens over their number, or 1 if they have no weight."""
    return (weight / tokens).where(weight > 0, 1.0)


def lm_terms(logps: Tensor, weights: Tensor, mean_weight: Tensor) -> Tensor:
    """Each token's term of the loss. Their mean over the tokens that gave `mean_weight` is sum(w * nll) / sum(w)."""
    return -logps * weights / mean_weight


def token_mean(terms: Tensor) -> Tensor:
    """The mean of (N,) `terms`, or 0 if there are none."""
    return terms.sum() / max(len(terms), 1)


def lm_loss(
    logits: Tensor, labels: Tensor, critical_tokens: Sequence[int] | None = None, critical_alpha: float = 1.0
) -> Tensor:
    """sum(w * nll) / sum(w), where w is `critical_alpha` on the `critical_tokens` (ids) and 1 elsewhere.

    Args:
        logits: (B, T, V).
        labels: (B, T), as in transformers: not shifted, and -100 where ignored. With all ignored, the loss is 0.
    """
    for token in () if critical_tokens is None else critical_tokens:
        if isinstance(token, str) or not 0 <= token < logits.size(-1):
            raise ValueError(f"Critical token {token!r} is not an id in the vocabulary of {logits.size(-1)} tokens.")
    targets, logits = predicted(labels, logits)
    weights = token_weights(targets, critical_tokens, critical_alpha)
    logps = -F.cross_entropy(logits.float(), targets, reduction="none")
    return token_mean(lm_terms(logps, weights, mean_weight(weights.sum(), len(targets))))
