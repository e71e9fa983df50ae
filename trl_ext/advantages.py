"""From rewards to advantages. Tensors are (B, T), and `mask` is true on the tokens that the policy chose."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SumOverRanks = Callable[[Tensor], Tensor]


def _one_rank(total: Tensor) -> Tensor:
    return total


def masked_mean(x: Tensor, mask: Tensor, sum_over_ranks: SumOverRanks = _one_rank) -> Tensor:
    """The mean of `x` under `mask`, or 0 for an empty mask."""
    total, count = sum_over_ranks(torch.stack([x.where(mask, 0.0).sum(), mask.sum()]))
    return total / count.clamp(min=1)


def mean_of_sums(x: Tensor, mask: Tensor, sum_over_ranks: SumOverRanks = _one_rank) -> Tensor:
    """`x` summed over each completion, and averaged over those that have any tokens."""
    return masked_mean(x.where(mask, 0.0).sum(dim=1), mask.any(dim=1), sum_over_ranks)


def masked_moments(x: Tensor, mask: Tensor, sum_over_ranks: SumOverRanks = _one_rank) -> tuple[Tensor, Tensor]:
    """The mean and population variance of `x` under `mask`."""
    mean = masked_mean(x, mask, sum_over_ranks)
    return mean, masked_mean((x - mean).square(), mask, sum_over_ranks)


def whiten(
    x: Tensor, mask: Tensor, keep_mean: bool = False, sum_over_ranks: SumOverRanks = _one_rank, damping: float = 0.0
) -> Tensor:
    """Give `x` unit variance under `mask`, and zero mean unless `keep_mean`. Masked entries become 0.

    `damping` is added to the variance, so that an `x` that holds only noise stays small.
    """
    mean, var = masked_moments(x, mask, sum_over_ranks)
    whitened = (x - mean) * torch.rsqrt(var + damping + 1e-8)
    return (whitened + mean if keep_mean else whitened).where(mask, 0.0)


def explained_variance(
    values: Tensor, returns: Tensor, mask: Tensor, sum_over_ranks: SumOverRanks = _one_rank
) -> Tensor:
    """1 - Var(returns - values) / Var(returns): 1 for a perfect critic, NaN when the returns are constant."""
    _, unexplained = masked_moments(returns - values, mask, sum_over_ranks)
    _, total = masked_moments(returns, mask, sum_over_ranks)
    return (1 - unexplained / total).where(total > 1e-10, torch.nan)


@torch.no_grad()
def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    gamma: float = 1.0,
    lam: float | Tensor = 0.95,
    final_values: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., arXiv 1506.02438).

    Args:
        rewards: (B, T) reward for each token.
        values: (B, T) value of the state before each token.
        mask: (B, T). The recursion steps over masked tokens, whatever they hold.
        lam: One lambda, or (B,) of them.
        final_values: (B,) value of the state after the last token, 0 by default.

    Returns:
        Advantages and returns, each (B, T) in float32, and 0 where masked.
    """
    rewards, values, mask = rewards.float(), values.float(), mask.bool()
    width = rewards.size(1)
    final = rewards.new_zeros(len(rewards)) if final_values is None else final_values.float()
    chosen = torch.arange(width, device=mask.device).where(mask, width)
    next_chosen = F.pad(chosen[:, 1:], (0, 1), value=width).flip(1).cummin(dim=1).values.flip(1)
    next_values = torch.cat([values, final[:, None]], dim=1).gather(1, next_chosen)
    advantages = (rewards + gamma * next_values - values).where(mask, 0.0)
    decay = torch.where(mask, gamma * (lam.view(-1, 1) if isinstance(lam, Tensor) else lam), 1.0)
    # A[t] = delta[t] + decay[t] * A[t + 1]. Each round doubles how far ahead the sums reach.
    for reach in (2**power for power in range((width - 1).bit_length())):
        advantages[:, :-reach] += decay[:, :-reach] * advantages[:, reach:]
        decay[:, :-reach] = decay[:, :-reach] * decay[:, reach:]
    return advantages.where(mask, 0.0), (advantages + values).where(mask, 0.0)


def adaptive_lam(mask: Tensor, alpha: float) -> Tensor:
    """(B,) lambdas of 1 - 1 / (alpha * length), so that a score reaches back into long completions.

    From VAPO (arXiv 2504.05118).
    """
    return (1 - 1 / (alpha * mask.sum(dim=1))).clamp(0, 1)


def group_advantages(scores: Tensor, group_size: int, scale: str) -> Tensor:
    """GRPO's advantages: each of `scores` (B,) less its group's mean, scaled as TRL's `scale_rewards` says.

    A score of NaN is left out of the statistics, and gets 0.
    """
    groups = scores.double().view(-1, group_size)
    advantages = groups - groups.nanmean(dim=1, keepdim=True)
    if scale != "none":
        pools = groups if scale == "group" else groups.view(1, -1)
        squares = (pools - pools.nanmean(dim=1, keepdim=True)).square().nansum(dim=1, keepdim=True)
        # TRL's 1e-4 would drown rewards in a small unit, so for those it shrinks with their spread.
        epsilon = (advantages.square().nanmean().sqrt() / 100).clamp(max=1e-4)
        advantages /= (squares / ((~pools.isnan()).sum(dim=1, keepdim=True) - 1)).sqrt() + epsilon
    return advantages.flatten().nan_to_num().float()
