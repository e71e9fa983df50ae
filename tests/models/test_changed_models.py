"""Adapted, patched, hooked, tied and resized models, in every role, against their own forward pass on each row."""

import copy
from pathlib import Path

import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
import trl
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import logged, supervised, trained
from torch import nn
from torch.testing import assert_close
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama

from trl_ext import AutoModelForCausalLMWithValueHead, ValueModel

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = ["a b", "c d e f g", "h", "a b c"]
PROMPT_IDS = tiny.tokenizer()(PROMPTS).input_ids
COMPLETIONS = [[9, 10, 0], [11, 12, 13, 14, 15], [0], [20, 0]]
ROWS = list(zip(PROMPT_IDS, COMPLETIONS, strict=True))
TOKENS = sum(map(len, COMPLETIONS))
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def lora(**settings):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)


def moved(model):
    """As if its adapter had been trained."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    return model


def adapted(config, architecture="llama", **settings):
    return lambda: moved(get_peft_model(tiny.model(architecture, **settings), copy.deepcopy(config)))


def two_adapters():
    model = get_peft_model(tiny.model(), lora())
    model.add_adapter("second", lora(target_modules=["up_proj"]))
    model.base_model.set_adapter(["default", "second"])
    return moved(model)


def scaled(output):
    if isinstance(output, torch.Tensor):
        return 2 * output
    if isinstance(output, tuple):
        return 2 * output[0], *output[1:]
    if "logits" in output:
        return CausalLMOutputWithPast(logits=2 * output.logits, cache=output.get("cache"))
    output.last_hidden_state = 2 * output.last_hidden_state
    return output


def patch(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: scaled(forward(*args, **kwargs))
    module.forward.__wrapped__ = forward  # `generate` reads the signature


def hook(module):
    module.register_forward_hook(lambda module, args, output: scaled(output))


def changed(change, part, make=tiny.model):
    def build():
        model = make()
        change(model.get_submodule(part))
        return model

    return build


def rule_out_words(layer):
    layer.register_forward_hook(lambda _, args, logits: logits.index_fill(-1, torch.tensor([5, 6]), -torch.inf))


def attend_more_sharply(attention):
    """Its own attention, which knows of masks and nothing else."""

    def sharp(module, query, *args, scaling, **kwargs):
        return sdpa_attention_forward(module, query, *args, scaling=3 * scaling, **kwargs)

    AttentionInterface.register("sharp", sharp)
    AttentionMaskInterface.register("sharp", sdpa_mask)
    attention.config._attn_implementation = "sharp"


class Sharper(modeling_llama.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        return scaled(super().forward(input_ids, attention_mask, position_ids, **kwargs))


def subclassed(model):
    model.__class__ = Sharper


def mask_gradient(layer):
    layer.weight.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) % 2)[:, None])


def tied():
    return tiny.model(tie_word_embeddings=True)


def resized():
    model = tied()
    model.resize_token_embeddings(40)
    return moved(model)


VIRTUAL = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
LAYER = "model.layers.0"
MODELS = {
    "stock": tiny.model,
    "resized": resized,
    "lora on the head": adapted(lora(target_modules=["q_proj", "lm_head"])),
    "lora on opt's head": adapted(lora(target_modules=["q_proj", "lm_head"]), "opt"),
    "lora on tied embeddings": adapted(lora(target_modules=["embed_tokens"]), tie_word_embeddings=True),
    "lora tied to the head": adapted(
        lora(target_modules=["embed_tokens"], ensure_weight_tying=True), tie_word_embeddings=True
    ),
    "lora on a parameter": adapted(lora(target_modules=[], target_parameters=["mlp.down_proj.weight"])),
    "dora": adapted(lora(target_modules=["q_proj", "lm_head"], use_dora=True)),
    "saved modules": adapted(lora(modules_to_save=["lm_head", "embed_tokens", "input_layernorm"])),
    "trainable tokens": adapted(lora(trainable_token_indices=[9, 12]), tie_word_embeddings=True),
    "two adapters": two_adapters,
    "prompt tuning": adapted(peft.PromptTuningConfig(**VIRTUAL), "gpt2"),
    "prefix tuning": adapted(peft.PrefixTuningConfig(**VIRTUAL)),
    "patched mlp": changed(patch, f"{LAYER}.mlp"),
    "patched attention": changed(patch, f"{LAYER}.self_attn"),
    "patched norm": changed(patch, f"{LAYER}.input_layernorm"),
    "patched layer": changed(patch, LAYER),
    "patched embeddings": changed(patch, "model.embed_tokens"),
    "patched head": changed(patch, "lm_head"),
    "patched model": changed(patch, ""),
    "patched under an adapter": changed(patch, "base_model.model", adapted(lora())),
    "subclassed model": changed(subclassed, ""),
    "own attention function": changed(attend_more_sharply, f"{LAYER}.self_attn"),
    "hooked gelu": changed(hook, "transformer.h.0.mlp.act", lambda: tiny.model("gpt2")),
    "hooked backbone": changed(hook, "model"),
    "hooked head": changed(rule_out_words, "lm_head"),
    "hooked model": changed(hook, ""),
    "gradient hook": changed(mask_gradient, "model.embed_tokens", tied),
}
# One of each way to be run, for the tests that would take too long with all.
FEW = ["lora on the head", "two adapters", "prompt tuning", "hooked model"]


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def own_logits(model, prompt, completion):
    return model(input_ids=torch.tensor([prompt + completion])).logits[0, -len(completion) - 1 : -1]


def own_logps(model):
    """Of `COMPLETIONS`, end to end."""
    return torch.cat(
        [-F.cross_entropy(own_logits(model, *row), torch.tensor(row[1]), reduction="none") for row in ROWS]
    )


def trainable(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def after_sgd(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return trainable(model)


def in_any_order(values):
    """An update takes its rows shuffled."""
    return values.detach().sort().values


class Watched:
    """A PPO trainer that raises the log-probs of `COMPLETIONS` by plain SGD, and what its functions were shown."""

    def __init__(self, policy, trainer=None, **settings):
        functions = {"policy_loss_func": self.loss, "kl_func": self.kl, "advantage_func": self.advantages}
        defaults = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_iterations": 1, "max_steps": 9}
        self.trainer = tiny.ppo(policy, trainer=functions | (trainer or {}), **defaults | settings)

    def loss(self, logps, old_logps, advantages, mask):
        self.logps = logps[mask].detach()
        return -logps

    def kl(self, logps, ref_logps):
        self.ref_logps = torch.cat([row[: len(ids)] for row, ids in zip(ref_logps, COMPLETIONS, strict=True)])
        return logps - ref_logps

    def advantages(self, rewards, values, mask):
        self.values = values[mask]
        return rewards

    def step(self):
        self.trainer.step(PROMPTS, COMPLETIONS, [1.0, 0.0, 2.0, 0.5])
        return self


def likeliest(model, prompt, length=4):
    completion = []
    while len(completion) < length and tiny.EOS not in completion:
        completion.append(int(own_logits(model, prompt, [*completion, 0])[-1].argmax()))
    return completion


@pytest.mark.parametrize("name", MODELS)
def test_ppo_samples_scores_and_trains_a_model_as_its_own_forward_pass_would(name):
    plain, run = build(name), Watched(build(name), top_k=1, max_completion_length=4)
    assert [text.token_ids for text in run.trainer.generate(PROMPTS)] == [likeliest(plain, ids) for ids in PROMPT_IDS]

    expected = own_logps(plain)
    assert_close(in_any_order(run.step().logps), in_any_order(expected), **CLOSE)
    # Neither the critic's update nor the policy's may reach another model through a patch that they share.
    assert_close(trainable(run.trainer.model), after_sgd(plain, -expected.mean()), **CLOSE)
    assert_close(run.step().ref_logps, expected, **CLOSE)


def token_rows():
    rows = [{"input_ids": p + c, "completion_mask": [0] * len(p) + [1] * len(c)} for p, c in ROWS]
    return tiny.Dataset.from_list(rows)


def sft(policy, trainer=None, **settings):
    return supervised("SFT", policy, token_rows(), trainer, **{"max_steps": 1, "completion_only_loss": True} | settings)


def distillation_loss(student, teacher):
    ours, theirs = (torch.cat([own_logits(model, *row) for row in ROWS])[:, :32] for model in (student, teacher))
    return F.kl_div(ours.log_softmax(1), theirs.softmax(1).detach(), reduction="sum") / TOKENS


@pytest.mark.parametrize("name", [*FEW, "trainable tokens", "gradient hook"])
@pytest.mark.parametrize("taught", [False, True])
def test_sft_trains_a_model_as_its_own_forward_pass_would(name, taught):
    plain, teacher = build(name), tiny.model(seed=1)
    loss = distillation_loss(plain, teacher) if taught else -own_logps(plain).mean()
    trainer = sft(build(name), {"teacher_model": teacher}, kd_coef=1.0) if taught else sft(build(name))
    assert_close(trainable(trained(trainer).model), after_sgd(plain, loss), **CLOSE)


@pytest.mark.parametrize("name", [*FEW, "lora on opt's head", "patched mlp", "hooked head"])
def test_a_teacher_and_a_reference_are_scored_whole(name):
    trainer = trained(sft(tiny.model(seed=1), {"teacher_model": build(name)}, padding_free=name == "prompt tuning"))
    assert logged(trainer, "loss/kd") == [
        pytest.approx(distillation_loss(tiny.model(seed=1), build(name)).item(), 1e-3)
    ]
    run = Watched(tiny.model(seed=1), {"ref_model": build(name)}, critic="none")
    assert_close(run.step().ref_logps, own_logps(build(name)), **CLOSE)


def dpo(policy, ref_model=None, **settings):
    answers = [" " + " ".join(tiny.WORDS[token] for token in ids if token) for ids in COMPLETIONS]
    data = tiny.dataset(PROMPTS, chosen=answers, rejected=[" y"] * 4)
    return trained(supervised("DPO", policy, data, {"ref_model": ref_model}, **settings))


def chosen_logp(model):
    rows = [(prompt, [token for token in ids if token] + [tiny.EOS]) for prompt, ids in ROWS]
    return (
        -sum(F.cross_entropy(own_logits(model, *row), torch.tensor(row[1]), reduction="sum") for row in rows).item() / 4
    )


def reference_logps(trainer):
    steps = zip(logged(trainer, "logps/chosen"), logged(trainer, "rewards/chosen"), strict=True)
    return [logp - reward / trainer.args.beta for logp, reward in steps]


@pytest.mark.parametrize("name", FEW)
@pytest.mark.parametrize("role", ["policy", "reference"])
def test_dpo_scores_its_policy_and_its_reference_whole(name, role):
    trainer = dpo(build(name)) if role == "policy" else dpo(tiny.model(seed=1), build(name))
    expected = chosen_logp(build(name))
    assert reference_logps(trainer) == pytest.approx([expected] * 2, abs=1e-3)
    assert role == "reference" or logged(trainer, "logps/chosen")[0] == pytest.approx(expected, abs=1e-3)


def test_dpo_runs_its_reference_in_the_precision_of_its_policy():
    assert logged(dpo(tiny.model(), bf16=True), "rewards/margins")[0] == 0


def with_head(model):
    model.v_head.summary.weight.data = torch.linspace(-1, 1, 16)[None]
    return model


@pytest.mark.parametrize("name", ["two adapters", "prompt tuning", "patched mlp"])
@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_critic_reads_the_states_of_the_whole_model(name, critic):
    plain, expected = build(name), []
    for prompt, completion in ROWS:
        hidden = plain(input_ids=torch.tensor([prompt + completion]), output_hidden_states=True).hidden_states[-1]
        expected.append(hidden[0, -len(completion) - 1 : -1] @ torch.linspace(-1, 1, 16))
    run = Watched(with_head(AutoModelForCausalLMWithValueHead(build(name))), critic=critic)
    assert_close(run.step().values, torch.cat(expected), **CLOSE)
    values = with_head(ValueModel(build(name)))(torch.tensor([[1, 1, 14, 0]]), torch.tensor([[0, 0, 1, 1]]))
    assert_close(values[0, 2], expected[2][0], **CLOSE)


def test_a_critic_starts_from_the_adapted_head_of_a_reward_model():
    scorer = tiny.model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    scorer, ids = moved(get_peft_model(scorer, LoraConfig(target_modules=["score"]))), torch.tensor([[7, 8, 9]])
    assert_close(ValueModel(scorer)(ids)[:, -1], scorer(ids).logits[:, 0])


def test_a_change_made_after_the_trainer_was_built_counts():
    run, plain = Watched(tiny.model(), top_k=1, max_completion_length=4), tiny.model()
    for model in (run.trainer.model, plain):
        patch(model.model.layers[0].mlp), hook(model.lm_head), patch(model)
    assert [text.token_ids for text in run.trainer.generate(PROMPTS)] == [likeliest(plain, ids) for ids in PROMPT_IDS]
    assert_close(in_any_order(run.step().logps), in_any_order(own_logps(plain)), **CLOSE)
    assert_close(run.ref_logps, own_logps(tiny.model()), **CLOSE)


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama.LlamaMLP, "forward"), (nn.Linear, "forward"), (modeling_llama, "rotate_half")]
)
def test_a_patch_on_a_class_or_a_shared_function_counts(owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 2 * original(*args))
    assert_close(Watched(tiny.model()).step().ref_logps, own_logps(tiny.model()), **CLOSE)


def test_a_patch_in_a_script_does_not_tie_the_reference_to_the_policy():
    model = tiny.model()
    script = {"mlp": model.model.layers[0].mlp}
    exec("original = mlp.forward\nmlp.forward = lambda x: 2 * original(x)", script)
    assert_close(Watched(model).step().step().ref_logps, own_logps(build("patched mlp")), **CLOSE)


@pytest.mark.parametrize("name", ["lora on the head", "trainable tokens", "patched head"])
def test_a_float32_head_keeps_its_adapter_or_patch(name):
    run, expected = Watched(build(name), cast_lm_head_to_fp32=True, critic="none").step(), own_logps(build(name))
    assert_close((in_any_order(run.logps), run.ref_logps), (in_any_order(expected), expected), **CLOSE)


def test_a_float32_head_may_be_tied_to_the_embeddings_of_a_bf16_base():
    run = Watched(get_peft_model(tied().bfloat16(), lora()), cast_lm_head_to_fp32=True, top_k=1)
    run.trainer.generate(PROMPTS)
    assert_close(run.step().ref_logps, own_logps(tied()), atol=0.1, rtol=0)


def test_a_large_adapted_head_gives_the_same_gradients_in_blocks():
    def make():
        torch.manual_seed(0)
        return adapted(lora(target_modules=["lm_head"]), vocab_size=2**16, num_hidden_layers=1)()

    ids = torch.randint(7, 2**16, (5, 60), generator=torch.Generator().manual_seed(0))
    trainer = trained(supervised("SFT", make(), tiny.Dataset.from_dict({"input_ids": ids.tolist()}), max_steps=1))
    assert_close(trainable(trainer.model), after_sgd(plain := make(), plain(ids, labels=ids).loss), **CLOSE)


def test_a_model_goes_from_one_trainer_to_the_next_with_its_patch():
    model = trained(sft(build("patched model"), learning_rate=0.0, bf16=True)).model
    run = Watched(model, {"peft_config": lora()}).step()
    assert_close(run.step().ref_logps, own_logps(build("patched model")), **CLOSE)


def test_a_trl_trainer_that_gets_the_model_later_keeps_its_own_settings():
    model = tiny.ppo(temperature=0.5).model
    trainer = trained(supervised("SFT", model, token_rows(), library=trl, max_steps=1, completion_only_loss=True))
    assert logged(trainer, "loss") == [pytest.approx(-own_logps(tiny.model()).mean().item(), abs=1e-3)]


def test_a_run_with_two_adapters_resumes_both():
    whole = trained(tiny.ppo(build("two adapters"), save_strategy="steps", save_steps=2))
    resumed = trained(tiny.ppo(build("two adapters")), resume_from_checkpoint="out/checkpoint-2")
    assert_close(tiny.weights(resumed), tiny.weights(whole))


NEW_WORDS = [*tiny.WORDS, "<new>", "<newer>"]


@pytest.mark.parametrize(
    ("adapter", "is_tied"),
    [
        (None, False),
        (lora(), False),
        (lora(modules_to_save=["embed_tokens", "lm_head"]), False),
        (lora(trainable_token_indices=[32, 33]), True),
        (lora(target_modules=["embed_tokens"]), True),
    ],
)
def test_a_folder_from_a_stage_that_added_tokens_serves_in_every_role(adapter, is_tied):
    model = AutoModelForCausalLM.from_pretrained(tiny.save(tiny.model(tie_word_embeddings=is_tied), "base"))
    model.resize_token_embeddings(len(NEW_WORDS), pad_to_multiple_of=8, mean_resizing=False)
    model = model if adapter is None else get_peft_model(model, adapter)
    first = trained(sft(model, {"processing_class": tiny.tokenizer(NEW_WORDS)}, output_dir="first"))
    first.save_model()
    expected = own_logps(first.model)

    run = Watched("first", {"processing_class": None, "ref_model": "first", "value_model": "first"}).step()
    assert len(run.trainer.processing_class) == len(NEW_WORDS)
    assert_close((in_any_order(run.logps), run.ref_logps), (in_any_order(expected), expected), **CLOSE)
    run.trainer.save_model()
    ids = torch.tensor([[7, 32, 33]])
    assert_close(ValueModel.from_pretrained("out")(ids), run.trainer.critic.model(ids))
    student = AutoModelForCausalLMWithValueHead.from_pretrained("first")
    taught = trained(sft(student, {"processing_class": None, "teacher_model": "first"}, output_dir="taught"))
    assert logged(taught, "loss/kd") == [pytest.approx(0, abs=1e-5)]
    assert len(taught.processing_class) == len(NEW_WORDS)


def test_an_adapter_folder_that_lacks_some_weights_is_refused(model_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_path), lora()).save_pretrained("adapter")
    file = Path("adapter/adapter_model.safetensors")
    save_file({key: x.clone() for key, x in load_file(file).items() if ".0." in key}, file)
    with pytest.raises(ValueError, match="adapter does not hold all the weights"):
        sft(tiny.model(), {"teacher_model": "adapter"})


@pytest.mark.parametrize("form", ["model", "folder", "folder from zero-3"])
def test_a_value_head_model_serves_as_a_reference_and_a_teacher(form):
    def given():
        model = AutoModelForCausalLMWithValueHead(tiny.model(seed=1))
        if form == "model":
            return model
        tiny.save(model, "given")
        if form == "folder from zero-3":
            save_file(model.state_dict(), "given/model.safetensors")
        return "given"

    plain = tiny.model(seed=1)
    assert_close(Watched(tiny.model(), {"ref_model": given()}).step().ref_logps, own_logps(plain), **CLOSE)
    assert reference_logps(dpo(tiny.model(), given()))[0] == pytest.approx(chosen_logp(plain), abs=1e-3)
    taught = trained(sft(tiny.model(), {"teacher_model": given()}))
    assert logged(taught, "loss/kd") == [pytest.approx(distillation_loss(tiny.model(), plain).item(), 1e-3)]


def test_a_critic_is_refused_as_a_reference():
    with pytest.raises(TypeError, match="`ref_model` needs a language model"):
        tiny.ppo(trainer={"ref_model": ValueModel(tiny.model())})
