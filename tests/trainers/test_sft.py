import copy
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from test_fast_path import LargestTensor
from tiny import ANSWERS, EOS, PROMPTS, logged, trained, weights
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from trl_ext.fast import called_head, logit_loss
from trl_ext.losses import kd_loss, lm_loss
from trl_ext.trainers import supervised

sft = partial(tiny.supervised, "SFT")
CRITICAL = {"critical_tokens": ["<eos>", 7, "k"], "critical_alpha": 4.0}
CRITICAL_IDS = [EOS, 7, tiny.WORDS.index("k")]
CHATS = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)
]


def teacher():
    return tiny.model("gemma2", seed=1, hidden_size=24, vocab_size=40)


def plain_losses(student, teacher, rows, alpha, temperature=1.0, divergence="forward_kl"):
    """The LM and KD losses from each row's full logits. A row is (ids before the labels, labelled ids)."""
    nll = weight = kd = tokens = 0
    for context, labelled in rows:
        ids, predicting = torch.tensor([context + labelled]), slice(len(context) - 1, -1)
        logits = student(ids).logits[0, predicting]
        w = torch.tensor([alpha if token in CRITICAL_IDS else 1.0 for token in labelled])
        nll, weight = nll - (w * Categorical(logits=logits).log_prob(torch.tensor(labelled))).sum(), weight + w.sum()
        taught = teacher(ids).logits[0, predicting, : tiny.VOCABULARY].detach()
        p, q = (Categorical(logits=x / temperature) for x in (taught, logits))
        middle = Categorical((p.probs + q.probs) / 2)
        pairs = {"forward_kl": [(p, q)], "reverse_kl": [(q, p)], "jsd": [(p, middle), (q, middle)]}[divergence]
        kd, tokens = kd + sum(kl_divergence(*pair).sum() for pair in pairs) / len(pairs), tokens + len(labelled)
    return nll / weight, temperature**2 * kd / tokens


def rows(chat=False):
    encode = tiny.tokenizer().encode
    pairs = zip(PROMPTS, ANSWERS, strict=True)
    if chat:
        return [(encode(f"user {prompt} <end> assistant"), encode(f"{answer} <end>")) for prompt, answer in pairs]
    return [(encode(prompt), [*encode(answer), EOS]) for prompt, answer in pairs]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "loss_type": "dft"}),
        ("qwen3", {"packing": True, "max_length": 16}),
        ("mixtral", {"router_aux_loss_coef": 0.5, "activation_checkpointing": True}),
        ("opt", {}),
    ],
)
def test_with_our_options_off_it_is_trls_sft(architecture, settings):
    ours, theirs = (trained(sft(tiny.model(architecture), **settings, **library)) for library in ({}, {"library": trl}))
    assert_close(weights(ours), weights(theirs), atol=1e-5, rtol=0)
    for key in ("loss", "entropy", "mean_token_accuracy"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), abs=1e-5)


@pytest.mark.parametrize("taught_by", [None, "model", "path", "function"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "kd_divergence": "reverse_kl"},
        {"packing": True, "max_length": 16, "kd_divergence": "jsd"},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16, "activation_checkpointing": True},
        {"assistant_only_loss": True},
        {"lora": True},
        {"architecture": "opt"},
    ],
    ids=lambda variant: "-".join(variant),
)
def test_weights_and_distillation_equal_the_full_logits_calculation(taught_by, variant, monkeypatch):
    monkeypatch.setattr(called_head, "_CPU_LOGITS", 7 * tiny.VOCABULARY)
    monkeypatch.setattr(logit_loss, "_CPU_RUN_LOGITS", 3 * tiny.VOCABULARY)
    settings, options, coef = CRITICAL | variant, {"eval_dataset": None}, 0.4 if taught_by else 0.0
    divergence, chat = settings.pop("kd_divergence", "forward_kl"), "assistant_only_loss" in variant
    if settings.pop("lora", False):
        options["peft_config"] = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    if taught_by:
        settings |= {"kd_temperature": 2.0, "kd_divergence": divergence}
        sources = {
            "model": teacher(),
            "path": tiny.save(teacher(), "teacher"),
            "function": lambda **x: teacher()(**x).logits,
        }
        options["teacher_model"] = sources[taught_by]
    student = tiny.model(settings.pop("architecture", "llama"))
    plain = copy.deepcopy(student)
    trainer = sft(student, Dataset.from_dict({"messages": CHATS}) if chat else None, options, **settings)
    if "peft_config" in options:
        plain = type(trainer.model)(plain, options["peft_config"])
        plain.load_state_dict(trainer.model.state_dict())
    trainer.train()

    optimizer, expected = torch.optim.SGD(plain.parameters(), lr=0.1), []
    for _ in range(2):
        lm, kd = plain_losses(plain, teacher(), rows(chat), 4.0, 2.0, divergence)
        ((1 - coef) * lm + coef * kd).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append({"loss": ((1 - coef) * lm + coef * kd).item(), "loss/lm": lm.item(), "loss/kd": kd.item()})
    assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    for key in ["loss", "loss/lm"] + ["loss/kd"] * bool(taught_by):
        assert logged(trainer, key) == pytest.approx([step[key] for step in expected], abs=1e-5)


@pytest.mark.parametrize("taught", [False, True])
def test_a_step_is_one_of_sgd_on_the_public_losses(taught):
    distilling = {"kd_coef": 0.3, "kd_temperature": 2.0, "kd_divergence": "jsd"} if taught else {}
    options = {"teacher_model": teacher() if taught else None}
    trainer = trained(sft(trainer=options, max_steps=1, **CRITICAL, **distilling))

    plain, batch = tiny.model(), trainer.data_collator(list(trainer.train_dataset))
    labels, logits = batch.pop("labels"), plain(**batch).logits
    loss = lm_loss(logits, labels, CRITICAL_IDS, 4.0)
    if taught:
        loss = 0.7 * loss + 0.3 * kd_loss(logits, teacher()(**batch).logits, labels, 2.0, "jsd")
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-5)
    assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("batch_size", [8, 3])
def test_evaluation_reports_both_parts(batch_size):
    options = {"teacher_model": teacher(), "eval_dataset": tiny.dataset(completion=ANSWERS)}
    metrics = sft(trainer=options, per_device_eval_batch_size=batch_size, **CRITICAL).evaluate()
    lm, kd = plain_losses(tiny.model(), teacher(), rows(), 4.0)
    assert (metrics["eval_loss/lm"], metrics["eval_loss/kd"]) == pytest.approx((lm.item(), kd.item()))


def test_distillation_keeps_trls_metrics():
    ours, theirs = (
        trained(sft(trainer={"teacher_model": teacher()}, max_steps=1)),
        trained(sft(library=trl, max_steps=1)),
    )
    for key in ("entropy", "mean_token_accuracy"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key))


@pytest.mark.parametrize("taught", [False, True])
def test_one_forward_pass_and_no_full_logits(taught, monkeypatch):
    monkeypatch.setattr(called_head, "_CPU_LOGITS", 8000 * 16)
    data = Dataset.from_dict({"input_ids": torch.randint(8000, (8, 60)).tolist()})
    options = {"teacher_model": tiny.model(seed=1, vocab_size=8000)} if taught else {}
    trainer, passes = sft(tiny.model(vocab_size=8000), data, options, max_steps=1, **CRITICAL), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    with LargestTensor() as watch:
        trainer.train()
    assert len(passes) == 1 and watch.size < 8 * 60 * 8000 / 6


def test_the_teacher_is_frozen_and_not_saved():
    model = tiny.model(seed=1, attention_dropout=0.5)
    before = copy.deepcopy(model.state_dict())
    trained(sft(trainer={"teacher_model": model}, bf16=True, save_strategy="steps"))
    assert not model.training and not any(weight.requires_grad for weight in model.parameters())
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert [path.name for path in Path("out").rglob("*.safetensors")] == ["model.safetensors"]


def test_a_distillation_resumes_exactly():
    def build(**changes):
        return sft(
            trainer={"teacher_model": teacher()},
            max_steps=4,
            per_device_train_batch_size=3,
            optim="adamw_torch",
            **changes,
        )

    whole = trained(build(save_strategy="steps", save_steps=2))
    assert_close(weights(trained(build(), resume_from_checkpoint="out/checkpoint-2")), weights(whole), atol=0, rtol=0)


def test_activations_are_recomputed_only_when_a_batch_needs_the_memory(monkeypatch):
    assert not trained(sft()).model.is_activation_checkpointing
    assert trained(sft(activation_checkpointing=True)).model.is_activation_checkpointing
    monkeypatch.setattr(supervised, "memory_of", lambda device: 10_000)
    assert trained(sft()).model.is_activation_checkpointing
    assert not trained(sft(activation_checkpointing=False)).model.is_activation_checkpointing


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critical_tokens": ["a b"]}, r"'a b' is not one token: it becomes \['a', 'b'\]"),
        ({"critical_tokens": ["zebra"]}, "'zebra' is not one token"),
        ({"critical_tokens": [32]}, "32 is outside the vocabulary"),
        ({"critical_alpha": 2.0}, "no effect without `critical_tokens`"),
        ({"kd_coef": 0.5}, "no effect without a `teacher_model`"),
        ({"critical_tokens": [7], "loss_type": "dft"}, "cannot be combined"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sft(**settings)


def test_a_teacher_with_another_token_map_or_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="`teacher_model` has another tokenizer"):
        sft(trainer={"teacher_model": tiny.save(teacher(), "teacher", words=tiny.WORDS[:7] + tiny.WORDS[:6:-1])})
    with pytest.raises(ValueError, match="must return logits of shape"):
        sft(trainer={"teacher_model": lambda input_ids, attention_mask: torch.zeros(3, 32)}).train()
