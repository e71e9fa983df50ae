"""From what the reward functions return to a reward per token. NaN marks a completion that none of them scored."""

import torch
from torch import Tensor


def total_scores(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `rewards` (B, functions)."""
    return (rewards * weights).nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), torch.nan)


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """Minus `penalties` (B, T) on each policy token, plus the row's score (B,) on the last one."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return scores[:, None].where(is_last, 0.0) - penalties.where(mask, 0.0)


def credit_to_policy(rewards: Tensor, mask: Tensor) -> Tensor:
    """Move each of `rewards` (B, T) that lies on tool output to the policy token before it, which called the tool."""
    columns = torch.arange(mask.size(1), device=mask.device)
    first_chosen = mask.int().argmax(dim=1, keepdim=True)
    last_chosen = columns.where(mask, first_chosen).cummax(dim=1).values
    return torch.zeros_like(rewards).scatter_add(1, last_chosen, rewards).where(mask, 0.0)
