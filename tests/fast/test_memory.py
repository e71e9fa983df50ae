"""What saves memory must change no result."""

import pytest
import tiny
import torch
from tiny import logged, trained, weights
from torch.testing import assert_close

from trl_ext.rl import critics
from trl_ext.trainers import online


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_reserved_gradients_and_states_train_as_torchs_own_do(optim, monkeypatch):
    reserved = trained(tiny.ppo(optim=optim, weight_decay=0.1, max_tokens_per_pass=12))
    states = reserved.optimizer.state.values()
    assert len({state["exp_avg"].untyped_storage().data_ptr() for state in states}) == 1
    for module in (critics, online):
        monkeypatch.setattr(module, "reserve_for_update", lambda optimizer: None)
    plain = trained(tiny.ppo(optim=optim, weight_decay=0.1, max_tokens_per_pass=12))
    assert_close(weights(reserved), weights(plain), atol=0, rtol=0)


def published_in_bf16(**settings):
    model = tiny.model(**settings)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("make", "float32_head", "stored"),
    [
        (published_in_bf16, False, torch.bfloat16),
        (published_in_bf16, True, torch.float32),
        (tiny.model, False, torch.float32),
    ],
)
def test_the_references_embeddings_are_narrowed_only_if_nothing_is_lost(make, float32_head, stored, tied):
    trainer = trained(tiny.ppo(make(tie_word_embeddings=tied), bf16=True, cast_lm_head_to_fp32=float32_head))
    assert trainer.ref_model.get_input_embeddings().weight.dtype == stored
    assert logged(trainer, "objective/kl")[0] == 0


def test_a_resume_does_not_round_the_saved_reference():
    trained(tiny.ppo(bf16=True, save_strategy="steps", save_steps=2))
    resumed = trained(tiny.ppo(published_in_bf16(), bf16=True), resume_from_checkpoint="out/checkpoint-2")
    assert torch.equal(*(model.get_input_embeddings().weight for model in (resumed.ref_model, tiny.model())))
