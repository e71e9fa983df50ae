"""Where gradients and optimiser states live on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

_in_place = ContextVar("in_place", default=False)


def reserve_for_update(optimizer: torch.optim.Optimizer) -> None:
    """Give the weights zero gradients, unless they have some, and give AdamW its first state.

    Made one by one amid activations, these would leave the C heap full of holes that stay in memory.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    if not all(weight.grad is None and weight.is_cpu and weight.dtype == torch.float32 for weight in weights):
        return
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    is_amsgrad = any(group.get("amsgrad") for group in optimizer.param_groups)
    if type(optimizer) is torch.optim.AdamW and not optimizer.state and not is_amsgrad:
        means, squares = _zeros_in_one_block(weights), _zeros_in_one_block(weights)
        for weight, mean, square in zip(weights, means, squares, strict=True):
            optimizer.state[weight] = {"step": torch.tensor(0.0), "exp_avg": mean, "exp_avg_sq": square}


def _zeros_in_one_block(weights: list[nn.Parameter]) -> list[Tensor]:
    """A block this large lies outside the heap, and NumPy asks for huge pages for it."""
    sizes = [weight.numel() for weight in weights]
    parts = torch.from_numpy(np.zeros(sum(sizes), dtype=np.float32)).split(sizes)
    return [part.as_strided(weight.shape, weight.stride()) for part, weight in zip(parts, weights, strict=True)]


@contextmanager
def adding_gradients_in_place() -> Iterator[None]:
    """Let backward passes add straight to the `.grad` of vocabulary-sized tables.

    Autograd would build another table for each use in each pass. DDP and hooks, though, must see every addition.
    """
    token = _in_place.set(not torch.distributed.is_initialized())
    try:
        yield
    finally:
        _in_place.reset(token)


def gradient_to_add_to(table: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where a backward pass sums the gradient of `table`, and what it then hands to autograd."""
    is_hooked = table._backward_hooks or table._post_accumulate_grad_hooks
    if is_hooked or not (table.is_leaf and _in_place.get()):
        return (gradient := torch.zeros_like(table)), gradient
    if table.grad is None:
        table.grad = torch.zeros_like(table)
    return table.grad, None
