import json
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tiny import ppo, trained
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_ext import AutoModelForCausalLMWithValueHead, ValueModel

IDS = torch.tensor([[7, 8, 9, 10]])
HEAD = {"v_head.summary.weight": torch.linspace(-1, 1, 16)[None], "v_head.summary.bias": torch.tensor([0.5])}


def expected_values(backbone):
    return backbone(IDS).last_hidden_state @ HEAD["v_head.summary.weight"][0] + 0.5


def with_head(model):
    model.load_state_dict(HEAD, strict=False)
    return model.eval()


def adapter_on(path):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(path), config)


def test_the_causal_lm_returns_logits_loss_and_values_and_generates():
    lm = tiny.model()
    model = with_head(AutoModelForCausalLMWithValueHead(lm))
    plain = tiny.model()(IDS, labels=IDS)
    assert_close(model(IDS, labels=IDS), (plain.logits, plain.loss, expected_values(lm.model)))
    assert torch.equal(model.generate(IDS, max_new_tokens=3), lm.generate(IDS, max_new_tokens=3))


def test_left_padding_changes_no_value_with_gpt2():
    padded, mask = torch.tensor([[1, 1, 7, 8, 9, 10]]), torch.tensor([[0, 0, 1, 1, 1, 1]])
    expected = expected_values(tiny.model("gpt2").base_model)
    assert_close(with_head(ValueModel(tiny.model("gpt2")))(padded, mask)[:, 2:], expected)
    assert_close(with_head(AutoModelForCausalLMWithValueHead(tiny.model("gpt2")))(padded, mask)[2][:, 2:], expected)


@pytest.mark.filterwarnings("error:.*no value head")
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("model_class", [AutoModelForCausalLMWithValueHead, ValueModel])
def test_saving_and_loading_keeps_the_values(model_class, adapter, model_path):
    model = with_head(model_class(adapter_on(model_path) if adapter else tiny.model()))
    model.save_pretrained("saved")
    assert not list(Path("saved").rglob("*.bin"))
    assert_close(model_class.from_pretrained("saved")(IDS), model(IDS))
    assert_close(ValueModel.from_pretrained("saved/critic")(IDS), expected_values(model.backbone))


@pytest.mark.filterwarnings("error:.*no value head")
@pytest.mark.parametrize("layout", ["trl", "trl sharded", "trl pickled", "trl zero-3", "trl peft", "llama-factory"])
def test_value_heads_that_other_trainers_wrote_are_read(layout, model_path):
    lm, folder = adapter_on(model_path) if layout == "trl peft" else tiny.model(seed=3), Path("old")
    lm.save_pretrained(folder)
    state, weights_file = lm.state_dict(), folder / "model.safetensors"
    if layout == "trl":
        save_file(state | HEAD, weights_file)
    elif layout == "trl zero-3":
        save_file({f"pretrained_model.{key}": value for key, value in state.items()} | HEAD, weights_file)
    elif layout == "llama-factory":
        save_file(HEAD, folder / "value_head.safetensors")
    elif layout == "trl sharded":
        weights_file.unlink()
        shards = {"one.safetensors": state, "two.safetensors": HEAD}
        for name, tensors in shards.items():
            save_file(tensors, folder / name)
        index = {"metadata": {}, "weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        weights_file.unlink(missing_ok=True)
        torch.save(HEAD if layout == "trl peft" else state | HEAD, folder / "pytorch_model.bin")

    expected = expected_values(lm.get_decoder())
    assert_close(AutoModelForCausalLMWithValueHead.from_pretrained(folder)(IDS), (lm(IDS).logits, None, expected))
    assert_close(ValueModel.from_pretrained(folder)(IDS), expected)
    if layout == "trl zero-3":
        AutoModelForCausalLMWithValueHead.from_pretrained(folder).save_pretrained("again")
        for plain in (AutoModelForCausalLM.from_pretrained("again"), ppo(folder).model):
            assert_close(plain(IDS).logits, lm(IDS).logits)


@pytest.mark.parametrize("model_class", [AutoModelForCausalLMWithValueHead, ValueModel])
def test_a_missing_head_is_reported_and_starts_at_zero(model_class, model_path):
    with pytest.warns(UserWarning, match="no value head"):
        assert not model_class.from_pretrained(model_path).v_head.summary.weight.any()


@pytest.mark.filterwarnings("ignore:.*no value head")
@pytest.mark.parametrize("model_class", [AutoModelForCausalLMWithValueHead, ValueModel])
def test_a_saved_adapter_is_trainable_unless_asked_not_to_be(model_class, model_path):
    adapter_on(model_path).save_pretrained("adapter")
    for options, expected in [({}, True), ({"is_trainable": True}, True), ({"is_trainable": False}, False)]:
        model = model_class.from_pretrained("adapter", **options)
        assert any(weight.requires_grad for weight in model.pretrained_model.parameters()) == expected
        assert model.v_head.summary.weight.requires_grad
    assert all(
        weight.requires_grad for weight in model_class.from_pretrained(model_path, is_trainable=False).parameters()
    )


@pytest.mark.filterwarnings("ignore:.*no value head")
@pytest.mark.parametrize("model_class", [AutoModelForCausalLMWithValueHead, ValueModel])
def test_the_heads_dropout_acts_only_in_training_mode(model_class, model_path):
    model, hidden = model_class.from_pretrained(model_path, summary_dropout_prob=0.25), torch.ones(2000, 16)
    model.v_head.summary.weight.data[0, 0] = 1
    assert model.v_head(hidden).eq(1).all()
    assert model.train().v_head(hidden).eq(0).float().mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.filterwarnings("ignore:.*no value head")
def test_a_policy_with_a_frozen_adapter_is_refused(model_path):
    adapter_on(model_path).save_pretrained("adapter")
    with pytest.raises(ValueError, match="is_trainable=True"):
        ppo(AutoModelForCausalLMWithValueHead.from_pretrained("adapter", is_trainable=False))


def test_ppo_switches_the_heads_dropout_off():
    def train(**options):
        torch.manual_seed(0)
        return tiny.weights(
            trained(ppo(with_head(AutoModelForCausalLMWithValueHead(tiny.model(), **options)), critic="shared"))
        )

    assert_close(train(summary_dropout_prob=0.5), train())


@pytest.mark.parametrize(
    ("saved", "options", "loaded"),
    [
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.bfloat16, {"dtype": torch.float32}, torch.float32),
        (torch.float32, {"dtype": "bfloat16"}, torch.bfloat16),
        (torch.float32, {"torch_dtype": torch.bfloat16}, torch.bfloat16),
    ],
)
def test_the_model_loads_in_the_precision_asked_for_or_saved_and_its_head_in_float32(saved, options, loaded):
    with_head(AutoModelForCausalLMWithValueHead(tiny.model().to(saved))).save_pretrained("saved")
    model = AutoModelForCausalLMWithValueHead.from_pretrained("saved", **options)
    assert model.pretrained_model.dtype == loaded
    assert_close(model(IDS)[2], expected_values(tiny.model().model), atol=0.2, rtol=0)
    assert not options or ValueModel.from_pretrained("saved", **options).pretrained_model.dtype == loaded


def test_a_separate_critics_head_is_never_put_on_the_policy():
    trained(ppo()).save_model()
    with pytest.warns(UserWarning, match="no value head"):
        AutoModelForCausalLMWithValueHead.from_pretrained("out")


def test_a_head_from_a_later_release_is_refused(model_path):
    save_file(HEAD, Path(model_path, "value_head.safetensors"), {"format_version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        ValueModel.from_pretrained(model_path)


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("kind", ["smaller language model", "reward model", "earlier critic"])
def test_a_separate_critic_starts_from_the_value_model(kind, by_path):
    if kind == "reward model":
        model = tiny.model("qwen3", auto_class=AutoModelForSequenceClassification, num_labels=1)
        expected = model.score(model.model(IDS).last_hidden_state)[..., 0]
    elif kind == "earlier critic":
        model = with_head(ValueModel(tiny.model(seed=5)))
        expected = expected_values(model.backbone)
    else:
        model, expected = tiny.model("gpt2", hidden_size=8, num_hidden_layers=1), torch.zeros(1, 4)
    trainer = ppo(trainer={"value_model": tiny.save(model, "start") if by_path else model})
    assert_close(trainer.critic.model(IDS), expected)
    assert not torch.allclose(trained(trainer).critic.model(IDS), expected)


def test_a_reward_model_that_also_starts_the_critic_does_not_learn():
    model = tiny.model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    trained(ppo(reward=model, trainer={"value_model": model, "reward_processing_classes": tiny.tokenizer()}))
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_policy_with_a_value_head_brings_it_to_the_critic(critic, by_path):
    policy = with_head(AutoModelForCausalLMWithValueHead(tiny.model()))
    trainer = ppo(tiny.save(policy, "start") if by_path else policy, critic=critic)
    assert_close(trainer.critic.head.state_dict(prefix="v_head."), HEAD)


def test_an_unfit_value_model_is_refused():
    other_words = tiny.save(tiny.model(), "other", words=tiny.WORDS[:7] + tiny.WORDS[:6:-1])
    for model, message in [
        (other_words, "another tokenizer"),
        (tiny.model("bert"), "causal"),
        (tiny.model(vocab_size=9), "knows 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppo(trainer={"value_model": model})
    with pytest.raises(ValueError, match="critic='separate'"):
        ppo(trainer={"value_model": tiny.model()}, critic="shared")
