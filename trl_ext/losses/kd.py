"""Knowledge distillation (Hinton et al., arXiv 1503.02531)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .lm import predicted, token_mean

# Stands in for -inf: its probability is still 0, but 0 times it is not NaN.
_LOWEST_LOGIT = -1e4


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def _jsd(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, mixture) + _kl(teacher, mixture)) / 2


DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "forward_kl": lambda student, teacher: _kl(teacher, student),
    "reverse_kl": _kl,
    "jsd": _jsd,
}


def token_divergences(student_logits: Tensor, teacher_logits: Tensor, temperature: float, divergence: str) -> Tensor:
    """T^2 times the divergence at temperature T, for each row of logits. The wider vocabulary's padding is left out."""
    if divergence not in DIVERGENCES:
        raise ValueError(f"The divergence must be one of {list(DIVERGENCES)}, not {divergence!r}.")
    words = min(student_logits.size(-1), teacher_logits.size(-1))
    student, teacher = (
        (logits[..., :words].float().clamp(min=_LOWEST_LOGIT) / temperature).log_softmax(dim=-1)
        for logits in (student_logits, teacher_logits.detach())
    )
    return temperature**2 * DIVERGENCES[divergence](student, teacher).clamp(min=0)


def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    divergence: str = "forward_kl",
) -> Tensor:
    """T^2 * KL(teacher || student) at temperature T, averaged over the positions that predict a label.

    Args:
        student_logits, teacher_logits: (B, T, V). Either vocabulary may be padded.
        labels: (B, T), as in transformers: not shifted, and -100 where ignored. With all ignored, the loss is 0.
        divergence: `"forward_kl"`, `"reverse_kl"` or `"jsd"`.
    """
    _, student_logits, teacher_logits = predicted(labels, student_logits, teacher_logits)
    return token_mean(token_divergences(student_logits, teacher_logits, temperature, divergence))
