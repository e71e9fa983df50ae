"""Any per-token loss of the logits, without holding the logits of a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rounding import slices
from .called_head import CalledHead, tokens_per_block
from .cpu_layers import compute_dtype, linear
from .lm_head import Head, LMHead

# A block's logits are worked on in runs that fit a CPU's cache.
_CPU_RUN_LOGITS = 2**20
_WORDS_AT_ONCE = 4096

# Maps a run's float32 logits, and its slice of the tokens, to the sum of their losses.
RunLoss = Callable[[Tensor, slice], Tensor]


def logit_loss(head: Head, hidden: Tensor, loss_for: Callable[[slice], RunLoss]) -> Tensor:
    """Sum a loss over the logits of `hidden` (N, H). `loss_for(block)` prepares the loss for that block's runs."""
    if isinstance(head, CalledHead):
        return torch.stack(head.map_blocks(hidden, lambda logits, block: loss_for(block)(logits, slice(None)))).sum()
    return _LogitLoss.apply(hidden, head.weight, head.bias, head, loss_for, torch.is_grad_enabled())


class _LogitLoss(torch.autograd.Function):
    """Takes each block's gradient while its logits are at hand, so that they are never computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: LMHead, loss_for: Any, differentiate: bool
    ) -> Tensor:
        matrix = head.matrix()
        rows = hidden.detach().to(compute_dtype(weight))
        ctx.grads = grad_hidden, grad_weight, grad_bias = [
            torch.zeros_like(x, dtype=torch.float32) if x is not None and x.requires_grad and differentiate else None
            for x in (hidden, weight, bias)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        for block in slices(len(rows), tokens_per_block(len(weight), weight.device)):
            products = linear(rows[block], matrix, bias)
            run_loss = loss_for(block)
            for run in slices(len(products), tokens_per_block(len(weight), weight.device, _CPU_RUN_LOGITS)):
                with torch.set_grad_enabled(differentiate), torch.autocast(rows.device.type, enabled=False):
                    leaf = products[run].detach().requires_grad_()
                    loss = run_loss(head.finish(leaf), run)
                total += loss
                if differentiate:
                    products[run] = torch.autograd.grad(loss, leaf)[0]
            # `products` now holds its own gradient.
            if grad_hidden is not None:
                grad_hidden[block] = linear(products, matrix.T)
            if grad_weight is not None:
                for words in slices(len(weight), _WORDS_AT_ONCE):
                    grad_weight[words] += linear(products[:, words].T, rows[block].T)
            if grad_bias is not None:
                grad_bias += products.sum(dim=0, dtype=torch.float32)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(grads[0]) for grad in found), None, None, None
