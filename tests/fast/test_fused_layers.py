"""Fused Llama layers against the layers that they stand in for, with whatever a user has put on those."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from test_fast_path import PROMPTS, SETTINGS, tokens_fed
from torch.testing import assert_close

from trl_ext import AutoModelForCausalLMWithValueHead
from trl_ext.fast.llama_layer import fuse_llama_layers
from trl_ext.fast.preparation import prepare_layers, speed_up
from trl_ext.fast.sampling import sample
from trl_ext.fast.scoring import run_padded


def hook_on(name):
    return lambda model: model.get_submodule(f"model.layers.0.{name}").register_forward_hook(lambda _, x, y: 2 * y)


def patch_a_linear(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda x: 2 * x @ layer.weight.T


def lora(**settings):
    def adapt(model):
        get_peft_model(model, LoraConfig(init_lora_weights=False, **settings))

    return adapt


CHANGES = {
    "none": lambda model: None,
    "hooked norm": hook_on("post_attention_layernorm"),
    "hooked block": hook_on("mlp"),
    "hooked activation": hook_on("mlp.act_fn"),
    "hooked input linear": hook_on("self_attn.k_proj"),
    "hooked output linear": hook_on("mlp.down_proj"),
    "patched linear": patch_a_linear,
    "frozen linear": lambda model: model.model.layers[1].self_attn.q_proj.requires_grad_(False),
    "some adapters": lora(target_modules=["q_proj", "v_proj"]),
    "all adapters": lora(target_modules="all-linear", use_dora=True),
    "wrapped norm": lora(target_modules=["q_proj"], modules_to_save=["post_attention_layernorm"]),
}


def changed_model(change, **settings):
    model = tiny.model(attention_bias=True, mlp_bias=True, **settings).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:  # norms start at 1 and biases at 0, which would hide them
            weight.data += torch.randn_like(weight) / 4
    CHANGES[change](model)
    return model


@pytest.mark.parametrize(("change", "act"), [*((change, "silu") for change in CHANGES), ("none", "gelu")])
def test_outputs_gradients_and_samples_equal_the_plain_ones(change, act):
    plain, fused = changed_model(change, hidden_act=act), changed_model(change, hidden_act=act)
    speed_up(fused)
    fuse_llama_layers(fused)
    ids, direction = torch.randint(tiny.VOCABULARY, (3, 7)), torch.randn(3, 7, 16)
    results = []
    for model, output in ((fused, run_padded(fused.model, ids, torch.ones_like(ids))), (plain, plain.model(ids))):
        output.last_hidden_state.backward(direction)
        results.append((output.last_hidden_state, {name: weight.grad for name, weight in model.named_parameters()}))
    assert_close(*results, atol=1e-4, rtol=1e-4)

    expected = plain.generate(torch.tensor(PROMPTS[:1]), **SETTINGS | {"do_sample": False})[:, len(PROMPTS[0]) :]
    assert sample(fused, PROMPTS[:1], SETTINGS | {"top_k": 1}, prefill_tokens=64) == expected.tolist()


@pytest.mark.parametrize(
    ("on_cpu", "is_sharded", "change", "replaced"),
    [
        (True, False, "none", {"LlamaDecoderLayer", "Linear", "Embedding"}),
        (False, False, "none", {"LlamaDecoderLayer"}),
        (True, True, "none", set()),
        (True, False, "hooked block", set()),
    ],
)
def test_only_layers_that_may_be_gone_round_get_our_forward_pass(on_cpu, is_sharded, change, replaced):
    prepare_layers(model := changed_model(change), on_cpu, is_sharded)
    assert {type(module).__name__ for module in model.modules() if "forward" in vars(module)} == replaced


def test_the_policy_the_critic_and_the_reference_are_all_fused_by_default(monkeypatch):
    # Only Llama's own norm calls this. The last one lies outside the layers.
    norms, rsqrt = [], torch.rsqrt
    monkeypatch.setattr(torch, "rsqrt", lambda x: norms.append(x.dim() == 3) or rsqrt(x))
    policy = AutoModelForCausalLMWithValueHead(tiny.model("llama"))
    policy.pretrained_model(torch.tensor([[7]]), output_hidden_states=True)  # leaves transformers' hooks on it
    norms.clear()
    with tokens_fed() as passes:
        tiny.ppo(policy, bf16=True, activation_checkpointing=False).train()
    assert sum(norms) == len(passes) > 0


@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_window_in_the_config_is_ignored_where_the_model_ignores_it(architecture):
    model, ids = tiny.model(architecture, sliding_window=2), torch.randint(tiny.VOCABULARY, (2, 7))
    expected = model.model(ids, use_cache=False).last_hidden_state
    fuse_llama_layers(model)
    assert_close(run_padded(model.model, ids, torch.ones_like(ids)).last_hidden_state, expected, atol=1e-4, rtol=0)
