"""SFT's loss, without a trainer."""

import pytest
import tiny
import torch
from accelerate import PartialState
from test_fast_path import COMPLETIONS, PROMPTS, fast_model, padded_batch
from torch.testing import assert_close

from trl_ext.losses import kd_loss, lm_loss
from trl_ext.trainers.sft_loss import SFTLoss, critical_id
from trl_ext.trainers.teacher import Teacher

TEACHERS = {
    "none": lambda model: None,
    "model": lambda model: Teacher(model, is_sharded=False),
    "function": lambda model: Teacher(lambda **rows: model(**rows).logits, is_sharded=False),
}


@pytest.fixture(autouse=True)
def one_process():
    PartialState(cpu=True)


@pytest.mark.parametrize("taught_by", TEACHERS)
def test_uneven_batches_add_up_to_the_public_losses_of_the_whole_step(taught_by):
    teacher, student, plain = tiny.model(seed=1).requires_grad_(False), fast_model("llama"), tiny.model()
    loss = SFTLoss([0, 21], 4.0, TEACHERS[taught_by](teacher), 0.3, kd_temperature=2.0, kd_divergence="reverse_kl")
    batches = [padded_batch(PROMPTS[rows], COMPLETIONS[rows]) for rows in (slice(2), slice(2, None))]
    weight = loss.mean_weight([batch["labels"] for batch in batches])
    outputs = [loss.forward(student, weight, "train", **batch, fused_lm_head=True) for batch in batches]
    total = -sum(output.log_probs.sum() for output in outputs) / sum(map(len, COMPLETIONS))

    whole = padded_batch()
    labels, logits = whole.pop("labels"), plain(**whole).logits
    parts = {"loss/lm": lm_loss(logits, labels, [0, 21], 4.0)}
    expected = parts["loss/lm"]
    if taught_by != "none":
        parts["loss/kd"] = kd_loss(logits, teacher(**whole).logits, labels, 2.0, "reverse_kl")
        expected = 0.7 * expected + 0.3 * parts["loss/kd"]
    assert_close(total, expected)
    assert_close(*(torch.autograd.grad(x, [*model.parameters()]) for x, model in ((total, student), (expected, plain))))
    assert loss.means["eval"].pop() == {}
    assert loss.means["train"].pop() == pytest.approx({name: part.item() for name, part in parts.items()}, abs=1e-5)


@pytest.mark.parametrize("taught_by", TEACHERS)
def test_a_batch_without_labels_has_no_loss_and_no_gradient(taught_by):
    student, batch = fast_model("llama"), padded_batch()
    batch["labels"].fill_(-100)
    loss = SFTLoss([0], 4.0, TEACHERS[taught_by](tiny.model(seed=1)), 0.3)
    output = loss.forward(student, loss.mean_weight([batch["labels"]]), "train", **batch, fused_lm_head=True)
    output.log_probs.sum().backward()
    assert not output.log_probs.any() and not any(weight.grad.any() for weight in student.parameters())
    assert loss.means["train"].pop() == {}


def test_a_critical_token_is_text_or_an_id_that_the_model_knows():
    assert [critical_id(token, tiny.tokenizer(), 20) for token in ("<eos>", " a", "<unk>", 19)] == [0, 7, 2, 19]
    with pytest.raises(ValueError, match="20 is outside the vocabulary of 20"):
        critical_id(20, tiny.tokenizer(), 20)


def test_a_teacher_is_a_model_or_a_function():
    with pytest.raises(TypeError, match="a model or a function, not <class 'int'>"):
        Teacher(3, is_sharded=False)
