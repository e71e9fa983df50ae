from functools import partial

import pytest
import tiny
import torch
import trl
from peft import LoraConfig
from test_fast_path import tokens_fed
from tiny import ANSWERS, EOS, PROMPTS, logged, trained, weights
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

dpo = partial(tiny.supervised, "DPO")


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"loss_type": ["ipo"], "learning_rate": 1e-3}),
        ("gemma2", {"loss_type": ["sigmoid", "sft"], "use_weighting": True, "ld_alpha": 0.5}),
        ("llama", {"loss_type": ["robust"], "label_smoothing": 0.1, "precompute_ref_log_probs": True}),
        ("mixtral", {"router_aux_loss_coef": 0.5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ("llama", {"lora": True}),
        ("opt", {}),
    ],
)
def test_with_our_options_off_it_is_trls_dpo(architecture, settings):
    path, settings = tiny.save(tiny.model(architecture), "model"), dict(settings)
    options = (
        {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}
        if settings.pop("lora", 0)
        else {}
    )
    ours, theirs = (trained(dpo(path, trainer=options, **settings, **library)) for library in ({}, {"library": trl}))
    assert_close(weights(ours), weights(theirs), atol=1e-5, rtol=0)
    for key in ("loss", "entropy", "logits/chosen", "rewards/margins", "mean_token_accuracy"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), abs=1e-4)


@pytest.mark.parametrize("micro_batch", [8, 2])
def test_label_smoothing_equals_the_formula(micro_batch):
    split = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 8 // micro_batch}
    trainer = trained(
        dpo(trainer={"ref_model": tiny.model(seed=1)}, label_smoothing=0.2, beta=0.3, max_steps=1, **split)
    )

    policy, reference, encode = tiny.model(), tiny.model(seed=1), tiny.tokenizer().encode

    def log_ratio(prompt, answer):
        row = (encode(prompt), [*encode(answer), EOS])
        return (tiny.solo_logps(policy, *row)[0] - tiny.solo_logps(reference, *row)[0]).sum()

    rows = zip(PROMPTS, ANSWERS, ANSWERS[::-1], strict=True)
    z = torch.stack([log_ratio(prompt, chosen) - log_ratio(prompt, rejected) for prompt, chosen, rejected in rows])
    loss = (-0.8 * logsigmoid(0.3 * z) - 0.2 * logsigmoid(-0.3 * z)).mean()
    loss.backward()
    torch.optim.SGD(policy.parameters(), lr=0.1).step()
    assert logged(trainer, "loss") == pytest.approx([loss.item()])
    assert_close(trainer.model.state_dict(), policy.state_dict(), atol=1e-5, rtol=0)


def test_a_pairs_prompt_is_computed_once_and_padding_never():
    data = tiny.dataset(["a b c d e", "f"], chosen=[" g", " h i j"], rejected=[" k l", " m"])
    with tokens_fed() as fed:
        dpo(data=data, max_steps=1).train()
    assert fed == [6 + 7 + 4] * 2  # prompts, answers, and an EOS for each answer


def test_the_reference_is_the_policy_as_changed_in_memory(model_path):
    model = type(tiny.model()).from_pretrained(model_path)
    model.lm_head.weight.data *= 2
    first, second = logged(trained(dpo(model)), "rewards/margins")
    assert first == pytest.approx(0, abs=1e-6) and second > 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"loss_type": ["ipo"], "label_smoothing": 0.1}, "no effect"), ({"label_smoothing": 0.5}, "lie in")],
)
def test_label_smoothing_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        dpo(**settings)


def test_a_reference_with_another_token_map_is_refused():
    other = tiny.save(tiny.model(), "other", words=tiny.WORDS[:7] + tiny.WORDS[:6:-1])
    with pytest.raises(ValueError, match="`ref_model` has another tokenizer"):
        tiny.supervised("DPO", trainer={"ref_model": other})
