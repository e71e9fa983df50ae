"""The accelerator's branches of the fast path. Each runs on a GPU if there is one, and on the CPU in any case."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig
from test_fast_path import PROMPTS, SETTINGS, fast_model, gradients, padded_batch, plain_results
from tiny import logged, trained, weights
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_ext.rollout import decoding, lm_head, packing
from trl_ext.rollout.attention import FAST_ARCHITECTURES, run_backbone
from trl_ext.rollout.decoding import Decoder, ReplayingDecoder
from trl_ext.rollout.kv_cache import KVCache
from trl_ext.rollout.sampling import sample

DENSE = [name for name in FAST_ARCHITECTURES if name not in ("mixtral", "qwen3_moe")]


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def device(request, monkeypatch):
    monkeypatch.setattr(packing, "_OWN_KERNEL_DEVICES", ())
    monkeypatch.setattr(lm_head, "_OWN_KERNEL_DEVICES", ())
    if request.param == "cpu":
        monkeypatch.setattr(decoding, "record", traced)
    return request.param


def traced(step):
    """Stands in for a CUDA graph: the same operations on the same memory, with every Python value frozen."""
    step()
    graph = make_fx(step)()

    def replay():
        with torch.autocast("cpu", enabled=False):
            return graph()

    return replay


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2", "mixtral"])
def test_log_probs_and_gradients_equal_the_plain_ones(architecture, device):
    model = fast_model(architecture, temperature=0.7).to(device)
    output = model(**{name: x.to(device) for name, x in padded_batch().items()}, fused_lm_head=True)
    logps, entropy = output.log_probs[output.label_mask].cpu(), output.entropy[output.label_mask].cpu()
    results = (logps, entropy, gradients(model, logps, entropy))
    assert_close(results, plain_results(architecture), atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("decoder", [Decoder, ReplayingDecoder])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2"])
def test_the_likeliest_completions_equal_those_of_generate(architecture, decoder, device, monkeypatch):
    monkeypatch.setattr(ReplayingDecoder, "round_to", 16)
    model, settings = tiny.model(architecture).eval(), SETTINGS | {"max_new_tokens": 40}
    expected = [
        model.generate(torch.tensor([ids]), **settings | {"do_sample": False})[0, len(ids) :].tolist()
        for ids in PROMPTS
    ]
    model = fast_model(architecture).eval().to(device)
    assert sample(model, PROMPTS, settings | {"top_k": 1}, 8, check_every=4, decoder=decoder) == expected


@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules="all-linear", init_lora_weights=False)])
def test_a_trainer_samples_the_same_from_a_few_graphs(adapter, device, monkeypatch):
    def completions(cuda_graphs):
        torch.manual_seed(0)
        trainer = tiny.ppo(trainer={"peft_config": adapter}, use_cpu=device == "cpu", top_k=1, max_completion_length=40)
        trainer.args.cuda_graphs = cuda_graphs  # which a config refuses on a CPU
        return trainer.generate(tiny.PROMPTS)

    graphs, record = [], decoding.record
    monkeypatch.setattr(decoding, "record", lambda step: graphs.append(step) or record(step))
    assert completions(cuda_graphs=True) == completions(cuda_graphs=False)
    assert 1 <= len(graphs) <= 4  # for 8, 4, 2 and 1 rows


def test_cuda_graphs_are_refused_where_they_cannot_work():
    with pytest.raises(ValueError, match="needs a CUDA device"):
        tiny.ppo(cuda_graphs=True)
    for trainer in (tiny.ppo(tiny.model("mixtral")), tiny.ppo(tiny.model("opt"))):
        trainer.args.cuda_graphs = True
        with pytest.raises(ValueError, match="without experts, and settings that the fast sampler serves"):
            trainer._check_cuda_graphs()


@pytest.mark.parametrize("architecture", DENSE)
def test_no_layer_waits_for_the_device_in_training_or_decoding(architecture, monkeypatch):
    """A meta tensor has no values, so reading one on the host fails, as does mixing it with one on the CPU."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)  # it knows no meta device
    backbone = fast_model(architecture).base_model.to("meta")
    rows = packing.Packing([np.array(row) for row in PROMPTS], backbone.device)
    run_backbone(backbone, rows.tokens, rows.positions, rows).last_hidden_state.sum().backward()
    assert all(weight.grad.is_meta for weight in backbone.parameters())

    cache = KVCache(2, torch.ones(3, 5, dtype=torch.bool, device="meta"), max_new_tokens=4, round_to=8)
    prompts = torch.empty(3, 5, getattr(backbone.config, "num_key_value_heads", 4), 4, device="meta")
    with torch.no_grad():
        cache.store_prompts(0, tokens := torch.arange(3, device="meta"), prompts, prompts)
        cache.advance()
        assert Decoder(backbone, cache)(tokens, tokens).shape == (3, 16)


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
    monkeypatch.setattr(packing, "_OWN_KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(lm_head, "_OWN_KERNEL_DEVICES", ("cpu",))
    assert_close(on_device, train(use_cpu=True), atol=1e-3, rtol=0, check_device=False)
