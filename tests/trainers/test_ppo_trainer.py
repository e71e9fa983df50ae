"""The ways in which a PPO trainer goes wrong around its update."""

from unittest.mock import Mock

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import COMPLETIONS, END_OF_TURN, EOS, PAD, PROMPTS, logged, ppo, replay, rollouts, trained, weights
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import AutoModelForSeq2SeqLM, BitsAndBytesConfig, T5Config, TrainerCallback

from trl_ext import PPOConfig, PPOTrainer, hardware

CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


def lora(**settings):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)


def assert_starts_on_policy(trainer, tolerance=1e-5):
    """With a learning rate of 0, the second epoch shows whether two forward passes agree."""
    assert logged(trainer, "objective/kl") == [0.0]
    assert logged(trainer, "policy/ratio")[1] == pytest.approx(1.0, abs=tolerance)
    assert logged(trainer, "policy/approx_kl")[1] < tolerance


def test_the_default_config_trains_on_this_machine(model_path):
    model = tiny.model(max_position_embeddings=1024)
    trainer = trained(PPOTrainer(tiny.save(model, model_path), tiny.token_sum, train_dataset=tiny.dataset()))
    assert trainer.args.output_dir == "model-PPO" and trainer.state.global_step == 6
    assert trainer.args.use_cpu != torch.accelerator.is_available()
    assert not torch.equal(trainer.model.lm_head.weight.cpu(), model.lm_head.weight)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_precision_follows_the_hardware(has_instructions, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert hardware.has_fast_bf16(use_cpu=True) == PPOConfig(use_cpu=True).bf16 == has_instructions


class Draws(TorchFunctionMode):
    """Notes the log-probs over the vocabulary that a sampler draws from: the only softmax of that width."""

    def __init__(self):
        super().__init__()
        self.logps = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", None) == "softmax" and result.shape[1:] == (tiny.VOCABULARY,):
            self.logps.append(result.log())
        return result


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt"])
def test_the_sampler_the_scorer_and_the_plain_model_give_the_same_log_probs(architecture, bf16):
    def kl(logps, ref_logps):
        scored.update(old=logps[0], reference=ref_logps[0])
        return logps - ref_logps

    def loss(logps, old_logps, advantages, mask):
        scored.update(trained=logps[0].detach())
        return -advantages * logps

    scored, close = {}, {"atol": 0.1 if bf16 else 1e-4, "rtol": 0}
    shaping = {"temperature": 0.7, "top_k": 8, "generation_kwargs": {"suppress_tokens": [EOS, 7]}}
    functions = {"kl_func": kl, "policy_loss_func": loss}
    trainer = ppo(tiny.model(architecture), trainer=functions, bf16=bf16, num_iterations=1, **shaping)
    with Draws() as draws:
        (completion,) = trainer.generate(["c d e"])
    trainer.step(["c d e"], [completion], [1.0])

    ids = torch.tensor(completion.token_ids)[:, None]
    plain = (tiny.model(architecture)(torch.tensor([[9, 10, 11, *ids]])).logits[0, 2:-1] / 0.7).log_softmax(dim=1)
    assert_close(scored, dict.fromkeys(("old", "reference", "trained"), plain.gather(1, ids)[:, 0]), **close)
    # The sampler draws from the same distribution, cut down to the words that its settings leave.
    drawn = torch.cat(draws.logps)
    is_left = drawn > -torch.inf
    assert drawn.shape == plain.shape and is_left.sum(dim=1).ge(8).all() and not is_left[:, [EOS, 7]].any()
    assert_close(drawn, plain.where(is_left, -torch.inf).log_softmax(dim=1), **close)


@pytest.mark.parametrize(
    ("architecture", "noise"),
    [
        ("gpt2", ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
        ("llama", ["attention_dropout"]),
        ("mixtral", ["attention_dropout", "router_jitter_noise"]),
        ("opt", ["dropout", "attention_dropout", "layerdrop"]),
        ("falcon", ["hidden_dropout", "attention_dropout"]),
    ],
)
def test_every_kind_of_dropout_is_off_and_the_config_keeps_it(architecture, noise):
    trainer = ppo(tiny.model(architecture, **dict.fromkeys(noise, 0.5)), max_steps=2, learning_rate=0.0)
    assert_starts_on_policy(trained(trainer))
    assert all(getattr(trainer.model.config, name) == 0.5 for name in noise)
    critic, ids = trainer.critic.model.train().backbone, torch.tensor([[7, 8, 9]])
    assert torch.equal(critic(ids).last_hidden_state, critic(ids).last_hidden_state)


@pytest.mark.parametrize("architecture", ["llama", "opt"])
def test_the_models_own_generation_config_does_not_shape_sampling(architecture):
    def sampled(**settings):
        model = tiny.model(architecture)
        model.generation_config.update(**settings)
        trainer = ppo(model, max_steps=1)
        seen = rollouts(trainer)
        trainer.train()
        return seen[0].completion_ids.tolist()

    assert sampled(do_sample=True, min_p=0.9, suppress_tokens=list(range(8, 28)), no_repeat_ngram_size=1) == sampled()


def test_a_generation_setting_that_our_sampler_lacks_still_takes_effect():
    trainer = ppo(max_steps=1, generation_kwargs={"sequence_bias": [[[9], 100.0]]})
    seen = rollouts(trainer)
    trainer.train()
    assert (seen[0].completion_ids == 9).all()


@pytest.mark.parametrize("architecture", ["llama", "opt"])
def test_every_declared_stop_token_ends_a_completion_without_penalty(architecture):
    model, stops, seen = tiny.model(architecture, eos_token_id=[10]), {EOS, END_OF_TURN, 10, 11, 12}, []
    model.generation_config.eos_token_id = [11]

    def zero(completion_ids, **kwargs):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    settings = {"max_completion_length": 3, "generation_kwargs": {"eos_token_id": 12}, "missing_eos_penalty": 2.0}
    data = tiny.dataset(CHATS)  # these prompts hold a stop token too
    trainer = trained(
        ppo(model, zero, data, max_steps=1, per_device_train_batch_size=512, num_generations=64, **settings)
    )
    assert {ids[-1] for ids in seen if len(ids) < 3} == stops
    assert not any(stops & set(ids[:-1]) for ids in seen)
    assert any(len(ids) == 3 and ids[-1] in stops for ids in seen) and any(ids[-1] == PAD for ids in seen)
    assert logged(trainer, "objective/scores") == pytest.approx([-2 * sum(ids[-1] not in stops for ids in seen) / 512])


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_changing_a_token_leaves_its_own_baseline_unchanged(critic):
    def old_values(completion):
        trainer = ppo(
            data=tiny.dataset(["a b"]),
            trainer=replay({"a b": completion}),
            critic=critic,
            per_device_train_batch_size=1,
            max_steps=1,
        )
        trainer.critic.head.summary.weight.data = torch.linspace(-1, 1, 16)[None]
        seen = rollouts(trainer)
        trainer.train()
        return seen[0].old_values[0]

    assert torch.isclose(old_values([9, 10, 11, 12]), old_values([9, 20, 11, 12])).tolist() == [
        True,
        True,
        False,
        False,
    ]


def test_the_reference_is_the_policy_as_changed_in_memory(model_path):
    model = type(tiny.model()).from_pretrained(model_path)
    model.lm_head.weight.data *= 2
    start = model.lm_head.weight.detach().clone()
    trainer = trained(ppo(model))
    assert logged(trainer, "objective/kl")[0] == 0 != logged(trainer, "objective/kl")[1]
    assert torch.equal(trainer.ref_model.lm_head.weight, start)


def test_a_model_that_was_trained_before_gets_a_reference_of_its_own():
    trainer = trained(ppo(trained(ppo(bf16=True)).model, bf16=True))
    assert logged(trainer, "objective/kl")[0] == 0 != logged(trainer, "objective/kl")[1]


def test_a_synced_reference_follows_the_policy():
    trainer = trained(ppo(sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=1.0))
    assert logged(trainer, "objective/kl") == [0, 0]


def test_a_bf16_model_trains_in_float32_so_that_tiny_updates_count():
    trainer = ppo(tiny.model().bfloat16(), bf16=True, learning_rate=1e-6)
    before, seen = weights(trainer), rollouts(trainer)
    after = weights(trained(trainer))
    for part in ("policy", "critic"):
        moved = torch.cat([(before[name] != after[name]).flatten() for name in before if name.startswith(part)])
        assert moved.float().mean() > 0.8
    assert {x.dtype for x in [*after.values(), seen[0].advantages, seen[0].returns, seen[0].old_logps]} == {
        torch.float32
    }


@pytest.mark.parametrize("critic", ["separate", "shared", "none"])
@pytest.mark.parametrize("rows", [1, 4])
def test_one_token_and_constant_rewards_give_finite_gradients(critic, rows):
    settings = {"per_device_train_batch_size": rows, "max_completion_length": 1, "whiten_rewards": True}
    trainer = trained(ppo(reward=lambda prompts, **_: [1.0] * len(prompts), critic=critic, **settings))
    assert torch.tensor(logged(trainer, "grad_norm")).isfinite().all()
    assert all(weight.isfinite().all() for weight in weights(trainer).values())


@pytest.mark.parametrize("critic", ["separate", "shared", "probe"])
@pytest.mark.parametrize("start", ["fresh", "trained adapter", "4-bit"])
def test_lora_shares_one_copy_of_the_base_weights(critic, start, model_path):
    policy, options = model_path, {"peft_config": lora(lora_dropout=0.5)}
    if start == "trained adapter":
        policy, options = get_peft_model(tiny.model(), lora(init_lora_weights=False, bias="all")), {}
    elif start == "4-bit":
        policy = tiny.save(tiny.model(hidden_size=64, intermediate_size=64, head_dim=16), "wide")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    trainer = ppo(policy, trainer=options, critic=critic, bf16=start == "4-bit", max_steps=6)
    base = {weight.data_ptr() for name, weight in trainer.model.named_parameters() if "lora" not in name}
    for other in filter(None, (trainer.ref_model, trainer.critic.model and trainer.critic.model.pretrained_model)):
        assert {weight.data_ptr() for name, weight in other.named_parameters() if "lora" not in name} == base

    before = weights(trainer)
    after = weights(trained(trainer))
    assert logged(trainer, "objective/kl")[0] == 0 != logged(trainer, "objective/kl")[1]
    for name in before:
        is_trained = "lora" in name or "summary" in name
        assert torch.equal(before[name], after[name]) != is_trained, name
        assert not is_trained or after[name].dtype == torch.float32


def test_streamed_chats_train_and_other_columns_reach_the_reward():
    def reward(prompts, completions, answer, **kwargs):
        assert [prompt[0]["content"].upper() for prompt in prompts] == answer
        assert {completion[0]["role"] for completion in completions} == {"assistant"}
        return [len(completion[0]["content"]) for completion in completions]

    data = tiny.dataset(CHATS[:3], answer=[prompt.upper() for prompt in PROMPTS[:3]]).to_iterable_dataset()
    assert trained(ppo(reward=reward, data=data, max_steps=6)).reward_stats.count == 12


def test_the_critic_has_its_own_optimiser_settings_and_schedule():
    trainer = ppo(
        max_steps=6,
        num_iterations=1,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        warmup_steps=2,
        value_learning_rate=0.04,
        value_lr_scheduler_type="linear",
        value_warmup_steps=0,
        value_adam_beta1=0.5,
        value_adam_beta2=0.6,
        value_weight_decay=0.3,
    )
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx([0, 0.005, 0.01, 0.008682, 0.0055, 0.002318], abs=1e-6)
    assert logged(trainer, "value/learning_rate") == pytest.approx([0.04 * (6 - step) / 6 for step in range(6)])
    settings = [
        (group["betas"], group["weight_decay"])
        for group in (trainer.critic.learner.optimizer.param_groups[0], trainer.optimizer.param_groups[0])
    ]
    assert settings == [((0.5, 0.6), 0.3), ((0.9, 0.999), 0.0)]


def test_lion_with_restarts_comes_through_transformers():
    trainer = ppo(optim="lion_32bit", lr_scheduler_type="cosine_with_restarts", lr_scheduler_kwargs={"num_cycles": 2})
    before = weights(trainer)
    after = weights(trained(trainer))
    assert type(trainer.critic.learner.optimizer).__name__ == "Lion"
    assert logged(trainer, "learning_rate") == pytest.approx([0.01, 0.005, 0.01, 0.005])
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_policy_and_critic_are_clipped_separately():
    trainer = ppo(
        optim="sgd", learning_rate=1.0, max_steps=1, num_iterations=1, max_grad_norm=0.01, value_max_grad_norm=0.002
    )
    before = weights(trainer)
    after = weights(trained(trainer))
    for part, norm in (("policy", 0.01), ("critic", 0.002)):
        step = torch.cat([(after[name] - before[name]).flatten() for name in before if name.startswith(part)])
        assert step.norm() == pytest.approx(norm, rel=1e-2)


def test_a_callback_stops_training_and_checkpointing_reaches_the_critic():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    trainer = trained(ppo(trainer={"callbacks": [Stop()]}, max_steps=10, activation_checkpointing=True))
    assert trainer.state.global_step == 3
    assert trainer.model.is_activation_checkpointing and trainer.critic.model.backbone.is_activation_checkpointing


def test_evaluation_changes_nothing_about_training():
    trainer = trained(ppo(trainer={"eval_dataset": tiny.dataset()}, eval_strategy="steps", eval_steps=1, kl_target=1.0))
    assert len(logged(trainer, "eval_objective/scores")) == 4 and trainer.reward_stats.count == 8
    assert_close(weights(trainer), weights(trained(ppo(kl_target=1.0))), atol=0, rtol=0)


def test_evaluation_weighs_a_short_last_batch_by_its_size_and_keeps_the_samples():
    trainer = ppo(trainer=replay(COMPLETIONS), per_device_eval_batch_size=7, log_completions=True)
    metrics, scores = trainer.evaluate(tiny.dataset()), tiny.token_sum(COMPLETIONS.values())
    assert metrics["eval_reward"] == pytest.approx(sum(scores) / 8) == -metrics["eval_loss"]
    assert {sample["prompt"]: sample["score"] for sample in trainer.eval_samples} == pytest.approx(
        dict(zip(PROMPTS, scores, strict=True))
    )


def test_the_metrics_reach_trackers_and_the_progress_bar_shows_the_score(capsys):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.update(logs)

    seen = {}
    trained(ppo(trainer={"callbacks": [Tracker()]}, disable_tqdm=False))
    expected = (
        "objective/kl objective/scores policy/approx_kl policy/ratio loss/policy loss/value value/explained_variance"
    )
    expected += (
        " value/clip_ratio time/sampling time/scoring time/rewards time/critic time/update tokens_per_second entropy"
    )
    assert set(expected.split()) <= set(seen)
    assert f"score {seen['objective/scores']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic": "both"}, "critic"),
        ({"lam": 1.5}, "lam"),
        ({"kl_estimator": "k9"}, "kl_estimator"),
        ({"scale_rewards": "batch"}, "scale_rewards"),
        ({"loss_type": "vespo"}, "vespo"),
        ({"off_policy_mask_threshold": 0.5}, "off_policy_mask_threshold"),
        ({"mask_truncated_completions": True, "missing_eos_penalty": 1.0}, "missing_eos_penalty"),
        ({"use_transformers_continuous_batching": True}, "half precision"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature"),
        ({"critic": "none", "value_learning_rate": 0.1}, "value_learning_rate"),
        ({"kl_target": 1.0, "beta": 0.0}, "kl_target"),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 3}, "whole number of updates"),
        ({"per_device_train_batch_size": 16}, "takes 16 prompts, and the training dataset has 8"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ppo(**settings).train()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": ["a", "b", "a " * 59]}, r"Row 2 of the training dataset .* has 59 tokens.* 64 positions"),
        ({"prompt": ["a", " ", "b"]}, "Row 1 of the training dataset has an empty prompt"),
        ({"prompt": ["a", None]}, "Row 1 of the training dataset has an empty prompt"),
        ({"prompt": [7]}, "Row 0 .* must all be text"),
        ({"question": ["a"]}, r"no `prompt` column, only \['question'\]"),
        ({"input_ids": [[7]]}, "Decode `input_ids`"),
        ({"prompt": []}, "no rows"),
    ],
)
def test_a_bad_prompt_is_named_before_training(columns, message, streamed):
    data = Dataset.from_dict(columns)
    with pytest.raises(ValueError, match=message):
        ppo(data=data.to_iterable_dataset() if streamed and len(data) else data)


def test_chats_need_a_template():
    with pytest.raises(ValueError, match=r"Row 0 .* no chat template"):
        ppo(data=tiny.dataset(CHATS), trainer={"processing_class": tiny.tokenizer(template=None)})


def test_an_encoder_decoder_is_refused():
    config = T5Config(vocab_size=tiny.VOCABULARY, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    with pytest.raises(ValueError, match="encoder-decoder"):
        ppo(AutoModelForSeq2SeqLM.from_config(config))


def test_tool_output_gets_no_advantage_and_no_loss():
    def with_tool_output(prompts, trainer):
        rows = len(prompts)
        fixed = {"completion_ids": [[9, 20, 21, 10, 22]] * rows, "env_mask": [[1, 0, 0, 1, 0]] * rows, "logprobs": None}
        return fixed | {"prompt_ids": trainer.processing_class(prompts).input_ids}

    settings = {"reward_normalization": "none", "whiten_advantages": False, "gamma": 0.5, "lam": 1.0, "max_steps": 1}
    trainer = ppo(
        reward=lambda prompts, **_: [8.0] * len(prompts), trainer={"rollout_func": with_tool_output}, **settings
    )
    seen = rollouts(trainer)
    assert logged(trained(trainer), "loss/policy") == [-6]
    assert seen[0].advantages.tolist() == [[4, 0, 0, 8, 0]] * 4


def test_vllm_is_left_to_trl(monkeypatch):
    engine = Mock(return_sampling_mask=False)
    engine.generate.side_effect = lambda prompts, **_: (
        None,
        [[9, 0]] * len(prompts),
        [[[-3.0]] * 2] * len(prompts),
        None,
        None,
    )
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: engine)
    trainer = trained(ppo(use_vllm=True))
    assert engine.generate.call_count == engine.sync_weights.call_count == 2
    assert len(logged(trainer, "sampling/importance_sampling_ratio/mean")) == 4


def test_a_critic_with_fewer_positions_limits_the_prompts():
    with pytest.raises(ValueError, match=r"Row 1 .* 10 positions"):
        ppo(trainer={"value_model": tiny.model("gpt2", max_position_embeddings=10)})


def test_a_trained_model_still_works_with_autograd_grad():
    def gradient(model):
        ids = torch.tensor([[7, 8, 9]])
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    model = trained(ppo(learning_rate=0.0)).model
    assert_close(gradient(model), gradient(tiny.model()), atol=1e-5, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())
