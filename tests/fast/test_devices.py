"""The accelerator's branches of the fast path. Each runs on a GPU if there is one, and on the CPU in any case."""

from copy import deepcopy

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig
from test_fast_path import PROMPTS, SETTINGS, fast_model, gradients, padded_batch, plain_results
from tiny import logged, trained, weights
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_ext.fast import decoding, flash, lm_head, packing
from trl_ext.fast.architectures import FAST_ARCHITECTURES
from trl_ext.fast.attention import Attention, run_backbone
from trl_ext.fast.decoding import Decoder, ReplayingDecoder
from trl_ext.fast.kv_cache import KVCache
from trl_ext.fast.sampling import sample

DENSE = [name for name in FAST_ARCHITECTURES if not hasattr(tiny.config(name), "num_experts_per_tok")]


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
    monkeypatch.setattr(decoding, "_FREE_ROWS", 1)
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
    assert len(graphs) == 1


@pytest.fixture
def flash_calls(device, monkeypatch):
    """Counts calls of FlashAttention. On a CPU, a loop over rows stands in for it."""
    calls, kernel = [], flash.attend if device == "cuda" else row_by_row
    monkeypatch.setattr(flash, "attend", lambda *args: calls.append(1) or kernel(*args))
    if device == "cpu":
        monkeypatch.setattr(flash, "serves", lambda *_: True)
    return calls


def row_by_row(attention, query, key, value, queries, keys):
    lengths, outputs = keys.starts.diff() if keys.lengths is None else keys.lengths, []
    for ours, start, length in zip(query.split(queries.starts.diff().tolist()), keys.starts, lengths, strict=False):
        age = torch.arange(length - len(ours), length)[:, None] - torch.arange(length)
        rows = (x.transpose(0, 1) for x in (ours, key[start : start + length], value[start : start + length]))
        visible = (age >= 0) & (age < (attention.window or length))
        outputs.append(F.scaled_dot_product_attention(*rows, visible, scale=attention.scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_flash_attention_equals_each_row_alone(window, key_heads, device, flash_calls):
    stem = np.arange(150)
    rows = [np.r_[stem, 200:290], np.r_[7:12], stem[:40], np.r_[stem, 300:301], np.r_[stem[:9], 400:700], stem]
    packed, attention = packing.Packing(rows, torch.device(device)), Attention(0, 0.2, window, None, 0.0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [torch.randn(len(packed.tokens), heads, 64).to(device, dtype) for heads in (6, key_heads, key_heads)]
    output = packed.attend(attention, *(x.requires_grad_() for x in inputs))

    def alone(slots):
        whole = flash.Spans(torch.tensor([0, len(slots)]), len(slots))
        return row_by_row(attention, *(x[slots].float().cpu() for x in inputs), whole, whole)

    ours, expected = (torch.cat(list(map(f, packed.slots))) for f in (lambda slots: output[slots].float().cpu(), alone))
    pull = torch.randn_like(ours)
    results = ([x, *torch.autograd.grad(x, inputs, pull)] for x in (ours, expected))
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()
    assert flash_calls


@pytest.mark.parametrize("decoder", [Decoder, ReplayingDecoder])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_flash_decoding_picks_tokens_that_the_plain_model_finds_likeliest(
    architecture, decoder, device, flash_calls, monkeypatch
):
    if (device, decoder) == ("cpu", ReplayingDecoder):
        pytest.skip("the stand-in for the kernel cannot be traced")
    monkeypatch.setattr(decoding, "_FREE_ROWS", 1)
    sizes = {"hidden_size": 64, "max_position_embeddings": 1024} | ({} if architecture == "gpt2" else {"head_dim": 16})
    plain = tiny.model(architecture, **sizes).eval()
    prompts = [*PROMPTS, torch.randint(4, tiny.VOCABULARY, (500,)).tolist()]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        settings = SETTINGS | {"max_new_tokens": 40, "top_k": 1}
        completions = sample(deepcopy(plain).to(device), prompts, settings, 600, check_every=4, decoder=decoder)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = plain(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        # In bf16 a near tie may go either way.
        assert (logits.amax(dim=1) - logits[range(len(completion)), completion]).max() < 0.25
    assert flash_calls and max(map(len, completions)) > 8


@pytest.mark.parametrize(
    ("options", "replays"), [({}, True), ({"use_dora": True}, False), ({"trainable_token_indices": [7]}, False)]
)
def test_of_adapters_only_plain_lora_is_replayed_by_default(options, replays):
    assert decoding.is_replayable(tiny.ppo(trainer={"peft_config": LoraConfig(**options)}).model) == replays


def test_cuda_graphs_are_refused_where_they_cannot_work():
    with pytest.raises(ValueError, match="needs a CUDA device"):
        tiny.ppo(cuda_graphs=True)
    for trainer in (tiny.ppo(tiny.model("mixtral")), tiny.ppo(tiny.model("opt"))):
        trainer.args.cuda_graphs = True
        with pytest.raises(ValueError, match="without experts, and settings that the fast sampler serves"):
            trainer.new_sampler(trainer.sampler.stops)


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


@pytest.mark.parametrize("critic", ["separate", "shared", "probe"])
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
