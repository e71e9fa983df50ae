"""The teacher in distillation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad

from ..fast.architectures import has_fast_path
from ..fast.called_head import CalledHead
from ..fast.cpu_layers import compute_dtype, linear
from ..fast.lm_head import LMHead
from ..fast.packing import padding_free_rows
from ..fast.scoring import can_score_in_parts, run_padded
from ..losses.lm import IGNORED
from ..models.backbone import Model, backbone_of, run_whole, without_peft

# A batch holds these for the student alone.
_STUDENT_INPUTS = ("labels", "fused_lm_head", "output_router_logits")


class Teacher:
    """A model that is already frozen, or a function from `input_ids` and `attention_mask` to (B, T, V) logits."""

    def __init__(self, source: Model | Callable[..., Any], is_sharded: bool) -> None:
        if not callable(source):
            raise TypeError(f"`teacher_model` must be an id, a path, a model or a function, not {type(source)}.")
        self._source, self._is_model = source, isinstance(source, Model)
        if self._is_model:
            check_head(source, is_sharded)

    @torch.no_grad()
    def read(self, batch: dict[str, Any]) -> Callable[[slice], Callable[[slice], Tensor]]:
        """Run on a batch. `read(...)(block)(run)` gives the logits for a run within a block of its labelled tokens."""
        inputs = {name: value for name, value in batch.items() if name not in _STUDENT_INPUTS}
        labelled = batch["labels"][:, 1:] != IGNORED
        if not (self._is_model and can_score_in_parts(self._source)):
            logits = self._whole_logits(inputs)
            rows, columns = labelled.nonzero(as_tuple=True)
            return lambda block: lambda run: logits[rows[block][run], columns[block][run]]
        head = LMHead.of(without_peft(self._source))
        hidden = run_padded(self._source, **inputs).last_hidden_state[:, :-1][labelled]
        if isinstance(head, CalledHead):
            return lambda block: head.logits(hidden[block]).__getitem__
        hidden, matrix = hidden.to(compute_dtype(head.weight)), head.matrix()

        def block_logits(block: slice) -> Callable[[slice], Tensor]:
            products = linear(hidden[block], matrix, head.bias)
            return lambda run: head.finish(products[run])

        return block_logits

    def _whole_logits(self, inputs: dict[str, Any]) -> Tensor:
        input_ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        if is_packed := mask is None:
            # The teacher gets ordinary padded rows, so that packed texts cannot see each other.
            texts = [input_ids.new_tensor(text) for text in padding_free_rows(input_ids, inputs["position_ids"])]
            input_ids, mask = pad(texts), pad([torch.ones_like(text) for text in texts])
        if not self._is_model:
            output = self._source(input_ids=input_ids, attention_mask=mask)
        else:
            rows = {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}
            output, _ = run_whole(self._source, **rows if is_packed else inputs | rows)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != input_ids.shape:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits)
            raise ValueError(f"`teacher_model` must return logits of shape {(*input_ids.shape, 'V')}, not {found}.")
        logits = logits.to(input_ids.device)
        return logits[mask.bool()].unflatten(0, inputs["input_ids"].shape) if is_packed else logits


@torch.no_grad()
def check_head(model: Model, is_sharded: bool) -> None:
    """Distillation applies a model's output layer itself, so check that for an architecture that no test covers."""
    if has_fast_path(without_peft(model)) or not can_score_in_parts(model):
        return
    if is_sharded:
        raise ValueError(
            f"Under FSDP or DeepSpeed, distillation needs models on the fast path, not {type(model).__name__}."
        )
    head, was_training = LMHead.of(without_peft(model)), model.training
    assert isinstance(head, LMHead)
    ids = torch.arange(4, device=model.device)[None]
    hidden = backbone_of(model.eval())(input_ids=ids).last_hidden_state
    ours, theirs = head.finish(linear(hidden.to(head.weight), head.weight, head.bias)), model(input_ids=ids).logits
    model.train(was_training)
    if ours.shape != theirs.shape or (ours - theirs).norm() > 0.02 * theirs.norm():
        raise ValueError(f"{type(model).__name__} makes its logits in a way that distillation does not support.")
