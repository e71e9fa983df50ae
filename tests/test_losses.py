import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from trl_ext.losses import kd_loss, lm_loss

DIVERGENCES = ["forward_kl", "reverse_kl", "jsd"]
LABELS = torch.tensor([[5, 1, -100, 2], [-100, -100, 3, 0]])
PREDICTING = ([0, 0, 1, 1], [0, 2, 1, 2])  # the positions before the labels that count


def test_lm_loss_on_paper():
    logits = torch.tensor([[[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]]]).log()
    loss = lm_loss(logits, torch.tensor([[0, 0, 1]]), critical_tokens=[1], critical_alpha=3.0)
    assert loss.item() == pytest.approx((math.log(2) + 3 * math.log(4)) / 4)


@given(st.lists(st.integers(0, 7), max_size=4), st.floats(0.1, 10))
def test_lm_loss_is_cross_entropy_with_class_weights(critical, alpha):
    logits, weight = torch.randn(2, 4, 8), torch.ones(8)
    weight[critical] = alpha
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), LABELS[:, 1:], weight)
    assert_close(lm_loss(logits, LABELS, critical, alpha), expected)


@pytest.mark.parametrize("token", [8, -1, "a"])
def test_lm_loss_refuses_a_token_outside_the_vocabulary(token):
    with pytest.raises(ValueError, match="vocabulary of 8"):
        lm_loss(torch.randn(2, 4, 8), LABELS, [token])


@pytest.mark.parametrize("sizes", [(64, 64), (64, 72), (72, 64)])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_kd_loss_equals_torchs_divergence_on_the_shifted_mask(divergence, sizes):
    logits = [torch.randn(2, 4, size) for size in sizes]
    student, teacher = (Categorical(logits=x[PREDICTING][:, :64] / 2) for x in logits)
    mixture = Categorical((student.probs + teacher.probs) / 2)
    expected = {
        "forward_kl": kl_divergence(teacher, student),
        "reverse_kl": kl_divergence(student, teacher),
        "jsd": (kl_divergence(student, mixture) + kl_divergence(teacher, mixture)) / 2,
    }
    assert_close(kd_loss(*logits, LABELS, 2.0, divergence), 4 * expected[divergence].mean())


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("case", ["-inf in teacher", "-inf in student", "-inf in both", "all ignored", "same in bf16"])
def test_kd_loss_is_finite_and_never_negative(case, divergence):
    student, teacher = torch.randn(2, 2, 4, 8) * 20
    student[..., 4] = -torch.inf if case in ("-inf in student", "-inf in both") else 0
    teacher[..., 4] = -torch.inf if case in ("-inf in teacher", "-inf in both") else 0
    if case == "same in bf16":
        student, teacher = student.bfloat16(), student.bfloat16()
    labels = torch.full_like(LABELS, -100) if case == "all ignored" else LABELS
    loss = kd_loss(student.requires_grad_(), teacher.requires_grad_(), labels, 2.0, divergence)
    loss.backward()
    assert loss.dtype == torch.float32 and 0 <= loss < torch.inf
    assert student.grad.isfinite().all() and teacher.grad is None


def test_lm_loss_is_zero_when_all_labels_are_ignored():
    logits = torch.randn(2, 4, 8, requires_grad=True)
    loss = lm_loss(logits, torch.full_like(LABELS, -100))
    loss.backward()
    assert loss == 0 and not logits.grad.any()
