"""Sampling completions: each distinct prompt is read once, and a finished row costs nothing more."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel
from trl.trainer.utils import pad

from ..models.backbone import context_length
from ..rounding import round_up
from .attention import run_backbone
from .decoding import Decoder
from .kv_cache import KVCache, Prefill
from .linear import fixed_weights
from .lm_head import LMHead
from .packing import Packing, split_by_tokens
from .stopping import StopStrings

_SETTINGS = {
    "bos_token_id",
    "do_sample",
    "eos_token_id",
    "max_new_tokens",
    "min_new_tokens",
    "min_p",
    "pad_token_id",
    "repetition_penalty",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
}
# Asking an accelerator which rows have finished stalls it, so it is asked only now and then.
_ACCELERATOR_CHECK_EVERY = 16
_BLOCK_WORDS = 256


def can_sample(settings: dict[str, Any]) -> bool:
    """Whether `sample` honours all of these `generate` settings."""
    given = {name for name, value in settings.items() if value is not None}
    return given <= _SETTINGS and "max_new_tokens" in given and settings["do_sample"]


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: list[list[int]],
    settings: dict[str, Any],
    prefill_tokens: int,
    cast_lm_head_to_fp32: bool = False,
    check_every: int | None = None,
    decoder: type[Decoder] = Decoder,
    stop_strings: StopStrings | None = None,
) -> list[list[int]]:
    """Sample a completion for each prompt, with its stop token if it reached one.

    Args:
        settings: As for `generate`. The model's own generation config plays no part.
        prefill_tokens: The most prompt tokens to read in one pass.
        check_every: Steps between looks for finished rows.
        decoder: How to run a step. `ReplayingDecoder` needs CUDA.
        stop_strings: A row that holds one is finished. What follows it in the row means nothing.
    """
    backbone, device, max_new_tokens = model.base_model, model.device, settings["max_new_tokens"]
    check_every = check_every or (1 if device.type == "cpu" else _ACCELERATOR_CHECK_EVERY)
    stop_ids = torch.tensor(settings["eos_token_id"], device=device)
    prompt_mask = pad([torch.ones(len(prompt), dtype=torch.bool) for prompt in prompts], padding_side="left").to(device)
    width = prompt_mask.size(1)
    # Padding repeats a token of the prompt, so that a repetition penalty sees nothing new.
    rows = [prompt[:1] * (width - len(prompt)) + prompt + [0] * max_new_tokens for prompt in prompts]
    tokens = torch.tensor(rows, device=device)
    prompt_lengths = prompt_mask.sum(dim=1)
    last_position = context_length(model.config) - 1
    processors = _logits_processors(settings, width, device)

    cache = KVCache(model.config.num_hidden_layers, prompt_mask, max_new_tokens, decoder.round_to)
    decode = decoder(backbone, cache)
    logits_of = LMHead.of(model, cast_lm_head_to_fp32).fixed(len(prompts))
    live = torch.arange(len(prompts), device=device)
    finished = torch.zeros_like(live, dtype=torch.bool)
    with fixed_weights(backbone, len(prompts)):
        hidden = _prefill(backbone, prompts, prompt_mask, cache, prefill_tokens)
        for step in range(max_new_tokens):
            chosen = _draw(processors(tokens[live, : width + step], logits_of(hidden)))
            tokens[live, width + step] = chosen
            finished |= torch.isin(chosen, stop_ids)
            checks = (step + 1) % check_every == 0
            if checks and stop_strings:
                so_far = tokens[live, width : width + step + 1].tolist()
                finished |= finished.new_tensor([stop_strings.end_in(ids, check_every) for ids in so_far])
            if checks and decode.is_worth_dropping(finished):
                kept = cache.drop(finished)
                live, chosen, finished = live[kept], chosen[kept], finished[kept]
            if len(live) == 0 or step + 1 == max_new_tokens:
                break
            cache.advance()
            # A row that runs past the context stays at its last position. The caller cuts that part off.
            positions = (prompt_lengths[live] + step).clamp(max=last_position)
            hidden = decode(chosen, positions)

    completions = tokens[:, width:]
    is_stop = torch.isin(completions, stop_ids)
    lengths = (is_stop.cumsum(dim=1) == 0).sum(dim=1) + 1
    return [row[:length] for row, length in zip(completions.tolist(), lengths.tolist(), strict=True)]


def _prefill(
    backbone: PreTrainedModel, prompts: list[list[int]], prompt_mask: Tensor, cache: KVCache, budget: int
) -> Tensor:
    """Fill `cache`, and return the hidden state after each prompt."""
    arrays = [np.array(prompt) for prompt in prompts]
    order, hidden = [], []
    for group in split_by_tokens(arrays, budget):
        rows = torch.tensor(group, device=prompt_mask.device)
        packing = Packing([arrays[row] for row in group], prompt_mask.device)
        slots = packing.padded_slots(prompt_mask[rows])
        output = run_backbone(backbone, packing.tokens, packing.positions, Prefill(packing, cache, rows, slots))
        order.append(rows)
        hidden.append(output.last_hidden_state[0, slots[:, -1]])
    return torch.cat(hidden)[torch.cat(order).argsort()]


def _logits_processors(settings: dict[str, Any], prompt_width: int, device: torch.device) -> LogitsProcessorList:
    """transformers' own processors, in the order in which `generate` applies them."""
    processors = LogitsProcessorList()
    if (penalty := settings.get("repetition_penalty")) not in (None, 1.0):
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
    if minimum := settings.get("min_new_tokens"):
        stop_ids = settings["eos_token_id"]
        processors.append(transformers.MinNewTokensLengthLogitsProcessor(prompt_width, minimum, stop_ids, device))
    if suppressed := settings.get("suppress_tokens"):
        processors.append(transformers.SuppressTokensLogitsProcessor(suppressed, device))
    if (temperature := settings.get("temperature")) not in (None, 1.0):
        processors.append(transformers.TemperatureLogitsWarper(float(temperature)))
    if top_k := settings.get("top_k"):
        processors.append(transformers.TopKLogitsWarper(top_k))
    if (top_p := settings.get("top_p")) not in (None, 1.0):
        processors.append(transformers.TopPLogitsWarper(top_p))
    if min_p := settings.get("min_p"):
        processors.append(transformers.MinPLogitsWarper(min_p))
    return processors


def _draw(logits: Tensor) -> Tensor:
    """Draw a block of words for each row, and then a word in it. One running sum over all words is slow and coarse."""
    padding = round_up(logits.size(1), _BLOCK_WORDS) - logits.size(1)
    blocks = F.pad(logits.softmax(dim=1), (0, padding)).unflatten(1, (-1, _BLOCK_WORDS))
    block = _invert_cdf(blocks.sum(dim=2))
    return block * _BLOCK_WORDS + _invert_cdf(blocks[torch.arange(len(blocks), device=block.device), block])


def _invert_cdf(weights: Tensor) -> Tensor:
    cdf = weights.cumsum(dim=1)
    # A point in (0, total] cannot land on a weight of 0.
    point = (1 - torch.rand_like(cdf[:, -1:])) * cdf[:, -1:]
    return torch.searchsorted(cdf, point)[:, 0]
