"""The accelerator's branches of the fast path. Each runs on a GPU if there is one, and on the CPU in any case."""

import pytest
import tiny
import torch
from test_fast_path import PROMPTS, SETTINGS, fast_model, gradients, padded_batch, plain_results
from tiny import logged, trained, weights
from torch.testing import assert_close

from trl_ext.rollout import lm_head, packing
from trl_ext.rollout.sampling import sample


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def device(request, monkeypatch):
    monkeypatch.setattr(packing, "_ROUND_TO", {})
    monkeypatch.setattr(lm_head, "_OWN_KERNEL_DEVICES", ())
    return request.param


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2", "mixtral"])
def test_log_probs_and_gradients_equal_the_plain_ones(architecture, device):
    model = fast_model(architecture, temperature=0.7).to(device)
    output = model(**{name: x.to(device) for name, x in padded_batch().items()}, fused_lm_head=True)
    logps, entropy = output.log_probs[output.label_mask].cpu(), output.entropy[output.label_mask].cpu()
    results = (logps, entropy, gradients(model, logps, entropy))
    assert_close(results, plain_results(architecture), atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "gemma2"])
def test_the_likeliest_completions_equal_those_of_generate(architecture, device):
    model, settings = tiny.model(architecture).eval(), SETTINGS | {"max_new_tokens": 40}
    expected = [
        model.generate(torch.tensor([ids]), **settings | {"do_sample": False})[0, len(ids) :].tolist()
        for ids in PROMPTS
    ]
    assert sample(model.to(device), PROMPTS, settings | {"top_k": 1}, prefill_tokens=8, check_every=16) == expected


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_ppo_in_bf16_starts_at_a_kl_of_zero_and_resumes(critic, device):
    settings = {"critic": critic, "bf16": True, "use_cpu": device == "cpu"}
    whole = trained(tiny.ppo(save_strategy="steps", save_steps=1, **settings))
    assert whole.model.device.type == device
    assert logged(whole, "objective/kl")[0] == pytest.approx(0, abs=1e-6)
    resumed = trained(tiny.ppo(**settings), resume_from_checkpoint="out/checkpoint-3")
    assert_close(weights(resumed), weights(whole), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_supervised_training_equals_the_cpus(kind, device, monkeypatch):
    def train(use_cpu):
        options = {"teacher_model": tiny.model(seed=1)} if kind == "SFT" else {}
        return weights(trained(tiny.supervised(kind, trainer=options, use_cpu=use_cpu)))

    on_device = train(use_cpu=device == "cpu")
    monkeypatch.setattr(packing, "_ROUND_TO", {"cpu": 1})
    monkeypatch.setattr(lm_head, "_OWN_KERNEL_DEVICES", ("cpu",))
    assert_close(on_device, train(use_cpu=True), atol=1e-3, rtol=0, check_device=False)
