"""From hidden states to log-probabilities, without ever holding the logits of a batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.kernels import ChunkedLogProbFunction

from ..models.stock import is_altered, needs_every_call
from ..rounding import slices
from .architectures import logit_shaping
from .called_head import CalledHead, Wanted
from .cpu_layers import compute_dtype, linear
from .gradients import gradient_to_add_to
from .linear import fixed_linear

# The per-token results, in the order and under the names that TRL gives them.
STATISTICS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# A tile of this many float32 logits stays in a CPU's cache.
_TILE_TOKENS, _TILE_WORDS = 1024, 1024
_ACCELERATOR_TILE_WORDS = 8192
_OWN_KERNEL_DEVICES = ("cpu",)


@dataclass
class LMHead:
    """A causal LM's output layer, and what the model does to its logits."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None
    full_precision: bool = False

    @staticmethod
    def of(model: PreTrainedModel, full_precision: bool = False) -> "Head":
        """The head of `model`: its matrix if that is all there is to it, and otherwise calls of its output layer."""
        config, layer = model.config.get_text_config(), output_layer(model)
        scale, softcap = logit_shaping(config)
        if has_matrix_head(model):
            return LMHead(layer.weight, layer.bias, scale, softcap, full_precision)
        words = None if needs_every_call(layer) else config.vocab_size
        return CalledHead(lambda hidden: _finished(layer(hidden[None])[0], scale, softcap), words)

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.weight.device.type, enabled=False) if self.full_precision else nullcontext()

    def centre(self) -> Tensor | None:
        """A vector to take off every row of the weight before rounding it to half precision, if that helps.

        Softmax ignores what all logits share. GPT-2's share about -100, where bfloat16 can only count in halves.
        """
        if self.softcap is not None or compute_dtype(self.weight).itemsize > 2:
            return None
        return self.weight.detach()[:: max(len(self.weight) // 1024, 1)].float().mean(dim=0)

    def matrix(self) -> Tensor:
        """The whole weight, centred and ready for a product."""
        return _centred(self.weight.detach(), self.centre(), compute_dtype(self.weight))

    def finish(self, products: Tensor) -> Tensor:
        """Turn the output layer's `products` into float32 logits."""
        return _finished(products, self.scale, self.softcap)

    def fixed(self, rows: int) -> Callable[[Tensor], Tensor]:
        """A function from hidden states to logits (up to a constant for each row), for weights that do not change."""
        with self.precision():
            project = fixed_linear(self.matrix(), self.bias, rows)

        def logits(hidden: Tensor) -> Tensor:
            with self.precision():
                return self.finish(project(hidden))

        return logits

    def statistics(self, hidden: Tensor, targets: Tensor, temperature: float, wanted: Wanted) -> dict[str, Tensor]:
        """The log-probability of each of the (N,) `targets`, and the other `wanted` ones of `STATISTICS`."""
        with self.precision():
            dtype = compute_dtype(self.weight)
            if hidden.device.type in _OWN_KERNEL_DEVICES:
                tiles = _Tiles(self, hidden.detach().to(dtype), self.centre(), temperature)
                results = _TiledLogProbs.apply(hidden, self.weight, self.bias, targets, tiles, wanted)
            else:
                centre = None if "mean_logits" in wanted else self.centre()
                results = ChunkedLogProbFunction.apply(
                    hidden.to(dtype),
                    self.weight if centre is None else self.weight - centre,
                    self.bias,
                    targets,
                    temperature,
                    _ACCELERATOR_TILE_WORDS,
                    self.softcap,
                    self.scale,
                    wanted,
                )
        return {name: result for name, result in zip(STATISTICS, results, strict=False) if result is not None}


Head = LMHead | CalledHead


def output_layer(model: PreTrainedModel) -> Any:
    """The module that makes the logits. `modules_to_save` only chooses one, so that one is given."""
    layer = model.get_output_embeddings()
    if type(layer) is not ModulesToSaveWrapper or is_altered(layer) or needs_every_call(layer):
        return layer
    is_saved = (
        not layer.disable_adapters and layer.active_adapters and layer.active_adapters[0] in layer.modules_to_save
    )
    return layer.modules_to_save[layer.active_adapters[0]] if is_saved else layer.original_module


def has_matrix_head(model: PreTrainedModel) -> bool:
    """Whether the output layer is a product with its `weight` and no more. An engine may have to gather that."""
    layer = output_layer(model)
    return type(layer).forward is nn.Linear.forward and not is_altered(layer)


def _finished(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = products.float() if scale == 1.0 else products.float() * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _centred(weight: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    if centre is None:
        return weight.to(dtype)
    centred = torch.empty_like(weight, dtype=dtype)
    for rows, out in zip(weight.split(_TILE_WORDS), centred.split(_TILE_WORDS), strict=True):
        out.copy_(rows - centre)
    return centred


@dataclass
class _Tiles:
    head: LMHead
    hidden: Tensor
    centre: Tensor | None
    temperature: float

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """For each tile: its tokens, its words, their weights, and its logits over the temperature."""
        dtype = self.hidden.dtype
        for words in slices(len(self.head.weight), _TILE_WORDS):
            weight = _centred(self.head.weight.detach()[words], self.centre, dtype)
            bias = None if self.head.bias is None else self.head.bias[words]
            for tokens in slices(len(self.hidden), _TILE_TOKENS):
                logits = self.head.finish(linear(self.hidden[tokens], weight, bias))
                yield tokens, words, weight, logits if self.temperature == 1.0 else logits.div_(self.temperature)


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each target's (N, 1) column in a tile, and whether it lies in that tile at all."""
    columns, width = targets[:, None] - words.start, words.stop - words.start
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


class _TiledLogProbs(torch.autograd.Function):
    """TRL's `ChunkedLogProbFunction` for a CPU, where that one takes its backward products in float32."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, tiles: _Tiles, wanted: Wanted
    ) -> tuple[Tensor | None, ...]:
        # For each token and each tile of words: the largest logit, and sums over d = logit - largest.
        shape = (len(hidden), math.ceil(len(weight) / _TILE_WORDS))
        largest, sum_exp, sum_d_exp, sum_exp_sq, sum_logits = torch.zeros(5, *shape)
        target_logits = torch.zeros(len(hidden))
        for tokens, words, _, logits in tiles:
            cell = (tokens, words.start // _TILE_WORDS)
            columns, here = _locate(targets[tokens], words)
            target_logits[tokens] += logits.gather(1, columns).where(here, 0.0)[:, 0]
            if "mean_logits" in wanted:
                sum_logits[cell] = logits.sum(dim=1)
            largest[cell] = logits.amax(dim=1)
            exp = logits.sub_(largest[cell][:, None]).exp()
            sum_exp[cell] = exp.sum(dim=1)
            if "entropy" in wanted:
                sum_d_exp[cell] = logits.mul_(exp).sum(dim=1)
            if "log_sum_sq_probs" in wanted:
                sum_exp_sq[cell] = exp.square_().sum(dim=1)

        log_z = (largest + sum_exp.log()).logsumexp(dim=1)
        log_peak = largest - log_z[:, None]
        entropy = -(log_peak.exp() * (sum_d_exp + log_peak * sum_exp)).sum(dim=1)
        shared_logit = 0.0 if tiles.centre is None else (hidden.float() * tiles.centre).sum(dim=1)
        others = {
            "log_sum_sq_probs": (2 * log_peak + sum_exp_sq.log()).logsumexp(dim=1),
            "mean_logits": sum_logits.sum(dim=1) / len(weight) + shared_logit * tiles.head.scale / tiles.temperature,
            "is_top1": target_logits >= largest.amax(dim=1),
        }
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*others.values())
        ctx.save_for_backward(targets, log_z, entropy)
        ctx.tiles = tiles
        results = {"entropy": entropy, **others}
        return target_logits - log_z, *(results[name] if name in wanted else None for name in STATISTICS[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        targets, log_z, entropy = ctx.saved_tensors
        tiles, head = ctx.tiles, ctx.tiles.head
        slope = head.scale / tiles.temperature
        grad_logps = (torch.zeros_like(log_z) if grads[0] is None else grads[0])[:, None] * slope
        grad_hidden = torch.zeros(tiles.hidden.shape)
        grad_weight, handed_back = gradient_to_add_to(head.weight) if ctx.needs_input_grad[1] else (None, None)
        grad_bias = torch.zeros_like(head.bias) if ctx.needs_input_grad[2] else None
        for tokens, words, weight, logits in tiles:
            cap_slope = None if head.softcap is None else 1 - (logits * (tiles.temperature / head.softcap)).square()
            logps = logits.sub_(log_z[tokens, None])
            # d log p(target) = onehot - p, and d entropy = -p (log p + entropy).
            factor = -grad_logps[tokens]
            if grads[1] is not None:
                factor = factor - slope * grads[1][tokens, None] * (logps + entropy[tokens, None])
            columns, here = _locate(targets[tokens], words)
            grad = logps.exp_().mul_(factor).scatter_add_(1, columns, grad_logps[tokens] * here)
            if cap_slope is not None:
                grad *= cap_slope
            if grad_bias is not None:
                grad_bias[words] += grad.sum(dim=0)
            grad = grad.to(weight.dtype)
            grad_hidden[tokens] += linear(grad, weight.T)
            if grad_weight is not None:
                grad_weight[words] += linear(grad.T, tiles.hidden[tokens].T)
        return grad_hidden, handed_back, grad_bias, None, None, None
