"""Running a model over a rollout, in passes that fit a token budget."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from accelerate.utils import gather
from torch import Tensor, nn

from ..fast.packing import split_by_tokens
from ..losses.lm import IGNORED
from ..rounding import slices
from .rollout import Rollout

# A pass without gradients keeps one layer's activations, and so has room for more tokens.
NO_GRAD_ROOM = 4


@dataclass
class Scored:
    """The results of a forward pass. `logps` and `entropy` are (B, T), and `hidden` covers the prompts too."""

    logps: Tensor
    entropy: Tensor | None = None
    hidden: Tensor | None = None
    router_loss: Tensor | None = None


@dataclass
class Scorer:
    """For models that `add_fast_scoring` has prepared.

    Attributes:
        budget: The most tokens in a pass with gradients.
        packs: Whether they count as packed, with a shared prefix once, or as padded.
        image_inputs: From each row's images and the `input_ids`, the model's other inputs.
    """

    budget: int
    packs: bool
    group_size: int = 1
    has_router_loss: bool = False
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    image_inputs: Callable[[list, Tensor], dict[str, Tensor]] | None = None

    def passes(self, batch: Rollout) -> list[Rollout]:
        """Cut `batch` by tokens, into as many passes on every rank, since each pass talks to the others."""
        rows = batch.token_rows()
        if self.packs:
            groups = split_by_tokens(rows, self.budget)
        else:
            size = max(self.budget // (batch.prompt_ids.size(1) + batch.width), 1)
            order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
            groups = [order[part] for part in slices(len(rows), size)]
        for _ in range(_most_on_any_rank(len(groups), batch) - len(groups)):
            groups.append([max(groups, key=len).pop()])
        return [batch.take(group).trimmed() for group in groups]

    def chunks(self, rollout: Rollout) -> list[Rollout]:
        """Cut `rollout` in order, for passes without gradients. Groups stay whole, so their prompt is read once."""
        longest = _most_on_any_rank(rollout.prompt_ids.size(1) + rollout.width, rollout)
        size = max(NO_GRAD_ROOM * self.budget // longest, 1)
        size, rows = size // self.group_size * self.group_size or size, range(len(rollout))
        return [rollout.take(rows[part]) for part in slices(len(rows), size)]

    def inputs(self, part: Rollout) -> dict[str, Tensor]:
        input_ids, attention_mask = part.whole_rows()
        images = self.image_inputs(part.images, input_ids) if part.images and self.image_inputs else {}
        return {"input_ids": input_ids, "attention_mask": attention_mask, **images}

    def score(self, model: nn.Module, part: Rollout, with_router_loss: bool = False) -> Scored:
        inputs, width = self.inputs(part), part.width
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)
        labels[:, :-width] = IGNORED
        if part.sampling_mask is not None:  # vLLM's log-probs are among the tokens that it could have sampled
            inputs["support_ids"] = nn.functional.pad(part.sampling_mask, (0, 0, part.prompt_ids.size(1), 0), value=-1)
        routing = {"output_router_logits": True} if with_router_loss and self.has_router_loss else {}
        with self.autocast():
            output = model(**inputs, **routing, labels=labels, fused_lm_head=True)
        entropy = None if output.entropy is None else output.entropy[:, -width:]
        return Scored(output.log_probs[:, -width:], entropy, output.hidden, output.aux_loss)

    def hidden(self, model: nn.Module, part: Rollout) -> Tensor:
        """The last hidden states alone, for which the output layer need not run."""
        inputs = self.inputs(part)
        with self.autocast():
            return model(**inputs, labels=torch.full_like(inputs["input_ids"], IGNORED), fused_lm_head=True).hidden

    @torch.no_grad()
    def logps(self, model: nn.Module, rollout: Rollout, watch: Callable[[Scored], None] | None = None) -> Tensor:
        """(B, T) log-probs of the completions. `watch` is shown each chunk's results."""
        logps = []
        for chunk in self.chunks(rollout):
            scored = self.score(model, chunk)
            logps.append(scored.logps)
            if watch:
                watch(scored)
            del scored  # its hidden states, before the next are made
        return torch.cat(logps)


def _most_on_any_rank(count: int, rollout: Rollout) -> int:
    return int(gather(rollout.row.new_tensor(count)).max())
