"""The loss of SFT with critical tokens or a teacher: `lm_loss` and `kd_loss`, without the logits of a batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..fast.lm_head import Head
from ..fast.logit_loss import RunLoss, logit_loss
from ..fast.scoring import ScoredTokens
from ..losses.kd import token_divergences
from ..losses.lm import IGNORED, lm_terms, mean_weight, token_weights
from ..metrics import Means
from ..ranks import sum_over_ranks
from .teacher import Teacher


def critical_id(token: str | int, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> int:
    """The id of a critical token that is given as an id or as text, for a model that knows `vocab_size` tokens."""
    if not isinstance(token, str):
        if not 0 <= token < (size := min(len(tokenizer), vocab_size)):
            raise ValueError(f"Critical token id {token} is outside the vocabulary of {size} tokens.")
        return int(token)
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
        return ids[0]
    if token in (vocabulary := tokenizer.get_vocab()):
        return vocabulary[token]
    raise ValueError(f"Critical token {token!r} is not one token: it becomes {tokenizer.convert_ids_to_tokens(ids)}.")


@dataclass
class SFTLoss:
    """(1 - kd_coef) * `lm_loss` + kd_coef * `kd_loss`, or without a teacher just `lm_loss`.

    Attributes:
        means: For `"train"` and for `"eval"`, the two parts as `loss/lm` and `loss/kd`.
    """

    critical_ids: Sequence[int] = ()
    critical_alpha: float = 1.0
    teacher: Teacher | None = None
    kd_coef: float = 0.0
    kd_temperature: float = 1.0
    kd_divergence: str = "forward_kl"
    means: dict[str, Means] = field(default_factory=lambda: defaultdict(Means), init=False)

    def mean_weight(self, labels: list[Tensor], over_ranks: bool = False) -> Tensor:
        """The mean weight of a labelled token, in the batches that make up one step."""
        targets = torch.cat([batch[:, 1:].flatten() for batch in labels])
        totals = torch.stack([self._weights(targets).sum(), (targets != IGNORED).sum()])
        return mean_weight(*sum_over_ranks(totals) if over_ranks else totals)

    def forward(self, model: Callable[..., Any], mean_weight: Tensor, mode: str, /, **inputs: Any) -> ScoredTokens:
        """Call a `model` that has fast scoring, and put minus our loss in the place of its `log_probs`.

        TRL sums those and divides by the step's tokens, which gives our loss. A call for logits is left as it is.
        """
        if not inputs.get("fused_lm_head"):
            return model(**inputs)
        means = self.means[mode]
        if self.teacher:
            return model(**inputs, score_tokens=partial(self._distil, self.teacher, inputs, mean_weight, means))
        output = model(**inputs)
        weights = self._weights(inputs["labels"][:, 1:])
        logps = output.log_probs[:, -weights.size(1) :]
        means.add("loss/lm", -logps, weights)
        output.log_probs = -lm_terms(logps, weights, mean_weight)
        return output

    def mix(self, lm: Any, kd: Any) -> Any:
        """The loss from its two parts, which may be tensors or floats."""
        return (1 - self.kd_coef) * lm + self.kd_coef * kd if self.teacher else lm

    def _weights(self, targets: Tensor) -> Tensor:
        return token_weights(targets, self.critical_ids, self.critical_alpha)

    def _distil(
        self,
        teacher: Teacher,
        inputs: dict[str, Any],
        mean_weight: Tensor,
        means: Means,
        head: Head,
        hidden: Tensor,
        targets: Tensor,
    ) -> dict[str, Tensor]:
        """Both losses, from one pass over the student's logits."""
        weights, teacher_logits = self._weights(targets), teacher.read(inputs)
        nll, divergence, entropy, is_top1 = torch.zeros(4, len(targets), device=targets.device)

        def loss_for(block: slice) -> RunLoss:
            teacher_block = teacher_logits(block)

            def run_loss(logits: Tensor, run: slice) -> Tensor:
                all_logps = logits.log_softmax(dim=1)
                logps = all_logps.gather(1, targets[block][run, None])[:, 0]
                kd = token_divergences(logits, teacher_block(run), self.kd_temperature, self.kd_divergence)
                with torch.no_grad():
                    nll[block][run], divergence[block][run] = -logps, kd
                    entropy[block][run] = -(all_logps.exp() * all_logps).sum(dim=1)
                    is_top1[block][run] = logps >= all_logps.amax(dim=1)
                return self.mix(lm_terms(logps, weights[block][run], mean_weight), kd).sum()

            return run_loss

        share = logit_loss(head, hidden, loss_for) / max(len(targets), 1)  # only the sum has a gradient
        means.add("loss/lm", nll, weights)
        means.add("loss/kd", divergence, torch.ones_like(divergence))
        return {"log_probs": -share.expand(len(targets)), "entropy": entropy, "is_top1": is_top1.bool()}
