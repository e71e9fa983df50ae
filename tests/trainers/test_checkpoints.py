import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from tiny import logged, ppo, trained, weights
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_ext import ValueModel
from trl_ext.trainers.manifest import Manifest

IDS = torch.tensor([[7, 8, 9, 10]])
RUN = {
    "max_steps": 12,
    "per_device_train_batch_size": 2,
    "generation_batch_size": 4,
    "lr_scheduler_type": "cosine",
    "kl_target": 0.1,
    "kl_horizon": 8,
    "save_strategy": "steps",
    "save_steps": 1,
}


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}


@pytest.mark.parametrize(
    "variant", ["separate", "shared", "probe", "none", "lora", "stream", "moe", "bf16", "synced", "guarded"]
)
def test_a_run_resumes_exactly_from_any_step(variant, model_path):
    def build(**changes):
        settings = {
            "shared": {"critic": "shared"},
            "probe": {"critic": "probe"},
            "none": {"critic": "none"},
            "lora": {"policy": model_path, "trainer": lora()},
            "stream": {"data": tiny.dataset(tiny.PROMPTS[:6]).to_iterable_dataset()},
            "moe": {"policy": tiny.model("mixtral")},
            "bf16": {"bf16": True},
            "synced": {"sync_ref_model": True, "ref_model_sync_steps": 3},
            "guarded": {"max_approx_kl": 1e-6},
        }
        return ppo(**RUN | settings.get(variant, {}) | changes)

    whole = trained(build())
    for step in (2, 4, 7, 8):  # between epochs, between rollouts, inside an epoch, at the end of the data
        resumed = trained(build(save_strategy="no"), resume_from_checkpoint=f"out/checkpoint-{step}")
        assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
        assert_close(resumed.reward_stats.state_dict(), whole.reward_stats.state_dict(), atol=0, rtol=0)
        assert resumed.beta == whole.beta
        assert logged(resumed, "objective/kl") == logged(whole, "objective/kl")


def test_the_reference_survives_a_resume_that_starts_from_the_checkpoints_own_weights():
    whole = trained(ppo(tiny.model(pad_token_id=tiny.PAD), **RUN))
    resumed = trained(
        ppo("out/checkpoint-4", **RUN | {"save_strategy": "no"}), resume_from_checkpoint="out/checkpoint-4"
    )
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def train_until_killed(folder, victim):
    """Train, and die by SIGKILL on the third call of `victim`, a method of the trainer or of a manifest."""
    os.chdir(folder)
    trainer, calls = ppo(**RUN | {"save_steps": 2, "save_total_limit": 1}), []
    owner = Manifest if victim == "write" else trainer
    method = getattr(owner, victim)

    def fatal(*args, **kwargs):
        calls.append(victim)
        return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 3 else method(*args, **kwargs)

    setattr(owner, victim, fatal)
    trainer.train()


@pytest.mark.parametrize(
    ("victim", "last_whole"), [("make_rollout", 8), ("_save_optimizer_and_scheduler", 4), ("write", 4)]
)
def test_a_killed_run_resumes_from_its_last_whole_checkpoint(victim, last_whole, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trl_ext.trainers.ppo"])
    process = context.Process(target=train_until_killed, args=(tmp_path, victim))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [path.name for path in Path("out").glob("checkpoint-*")] == [f"checkpoint-{last_whole}"]
    resumed = trained(ppo(**RUN), resume_from_checkpoint=True)
    assert_close(weights(resumed), weights(trained(ppo(**RUN | {"save_strategy": "no"}))), atol=0, rtol=0)


def test_a_damaged_or_foreign_checkpoint_is_refused_by_name():
    trained(ppo(**RUN | {"max_steps": 4}))
    os.truncate("out/checkpoint-1/critic/value_head.safetensors", 10)
    os.remove("out/checkpoint-2/optimizer.pt")
    manifest = Path("out/checkpoint-3/trl_ext_checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    for step, settings, message in [
        (1, {}, "damaged: critic/value_head.safetensors"),
        (2, {}, "damaged: optimizer.pt"),
        (3, {}, "format version 2"),
        (4, {"critic": "shared"}, "critic is 'separate'"),
        (4, {"policy": tiny.model("gpt2")}, "architecture is 'llama'"),
        (4, {"policy": tiny.model(hidden_size=32)}, "trained parameters"),
        (5, {}, "not a trl-ext checkpoint"),
    ]:
        with pytest.raises(ValueError, match=f"checkpoint-{step} .*{message}"):
            ppo(**RUN | settings).train(resume_from_checkpoint=f"out/checkpoint-{step}")


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize("adapter", [False, True])
def test_the_output_is_a_plain_model_with_the_critic_beside_it(critic, adapter, model_path):
    trainer = trained(ppo(model_path, trainer=lora() if adapter else {}, critic=critic))
    trainer.save_model()
    loaded = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained("out")
    assert_close(loaded(IDS).logits, trainer.model(IDS).logits)
    assert AutoTokenizer.from_pretrained("out").get_vocab() == tiny.tokenizer().get_vocab()
    backbone = trainer.critic.model.backbone if critic == "separate" else trainer.model.get_decoder()
    values = trainer.critic.head(backbone(IDS).last_hidden_state)[..., 0]
    assert values.any()
    assert_close(ValueModel.from_pretrained("out")(IDS), values)


def test_the_output_keeps_the_users_config_and_generation_config():
    model = tiny.model(attention_dropout=0.3, pad_token_id=tiny.PAD)
    model.generation_config.update(do_sample=True, temperature=0.3, top_k=7)
    path = tiny.save(model, "model")
    trained(ppo(path, temperature=0.9)).save_model()
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("out", name).read_text()) == json.loads(Path(path, name).read_text())


def test_the_best_checkpoint_comes_back_with_its_own_critic():
    def fading(prompts, trainer_state, completion_ids, **kwargs):
        return [score / 100 - abs(trainer_state.global_step - 4) for score in tiny.token_sum(completion_ids)]

    best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
    }
    trainer = trained(
        ppo(reward=fading, trainer={"eval_dataset": tiny.dataset()}, metric_for_best_model="reward", **RUN | best)
    )
    assert trainer.state.best_model_checkpoint == "out/checkpoint-4"
    assert_close(trainer.model(IDS).logits, AutoModelForCausalLM.from_pretrained("out/checkpoint-4")(IDS).logits)
    assert_close(trainer.critic.model(IDS), ValueModel.from_pretrained("out/checkpoint-4")(IDS))
