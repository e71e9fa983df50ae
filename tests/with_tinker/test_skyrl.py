"""Against a real server, through the real SDK. `run` starts the server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tinker
import tiny
import torch
from peft import LoraConfig
from tiny import PROMPTS, logged, rollouts, solo_logps, trained
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import trl_ext
from trl_ext.cli import main
from trl_ext.remote import tinker as remote

MODEL = os.environ.get("TINKER_TEST_MODEL")
pytestmark = pytest.mark.skipif(not MODEL, reason="needs the server that tests/with_tinker/run starts")
needs_the_servers_sdk = pytest.mark.skipif(
    tinker.__version__ != "0.27.2", reason="the server lacks what later SDKs ask"
)
SETTINGS = {"bf16": False, "per_device_train_batch_size": 8, "max_completion_length": 6, "learning_rate": 1e-2}
SETTINGS |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
EXAMPLE = Path(__file__).parents[2] / "examples/ppo_tinker.py"


def likes_a(completion_ids, **kwargs):
    return [ids.count(7) / 6 for ids in completion_ids]


def build(kind="PPO", reward=likes_a, trainer=None, **settings):
    critic = {"value_model": tiny.model(seed=3)} if kind == "PPO" and settings.get("critic") != "none" else {}
    args = getattr(trl_ext, f"{kind}Config")("out", **SETTINGS | settings)
    arguments = {"peft_config": LoraConfig(r=4, lora_alpha=32), "deadline": 180} | critic | (trainer or {})
    return getattr(remote, f"Tinker{kind}Trainer")(MODEL, reward, args, tiny.dataset(), **arguments)


def spy(monkeypatch, name):
    calls, method = [], getattr(tinker.TrainingClient, name)
    monkeypatch.setattr(tinker.TrainingClient, name, lambda self, *args: calls.append(args) or method(self, *args))
    return calls


@pytest.mark.parametrize("settings", [{}, {"kind": "GRPO", "num_generations": 4}], ids=["PPO", "GRPO"])
def test_the_reward_rises(settings):
    steps = {"max_steps": 24, "num_iterations": 1, "per_device_train_batch_size": 32, "num_generations": 4}
    trainer = trained(build(**steps | settings, learning_rate=3e-3))
    rewards = logged(trainer, "reward")
    print("first and last four rewards:", sum(rewards[:4]) / 4, sum(rewards[-4:]) / 4)
    assert sum(rewards[-4:]) > 2.5 * sum(rewards[:4]) > 0 and logged(trainer, "tokens_per_second")


def test_it_sends_the_local_trainers_advantages_and_settings(monkeypatch):
    gradients, steps = spy(monkeypatch, "forward_backward"), spy(monkeypatch, "optim_step")
    settings = {"missing_eos_penalty": 0.5, "epsilon_high": 0.3, "max_steps": 2, "shuffle_dataset": False, "lam": 0.8}
    trainer = build(reward=tiny.token_sum, warmup_steps=2, lr_scheduler_type="constant_with_warmup", **settings)
    head, seen = torch.nn.Linear(16, 1).state_dict(), rollouts(trainer)
    trainer.critic.head.summary.load_state_dict(head)
    trainer.train()

    lengths = seen[0].completion_mask.sum(dim=1).tolist()
    completions = [ids[:length] for ids, length in zip(seen[0].completion_ids.tolist(), lengths, strict=True)]
    arguments = tiny.replay(dict(zip(PROMPTS, completions, strict=True))) | {"value_model": tiny.model(seed=3)}
    local = tiny.ppo(MODEL, trainer=arguments, **SETTINGS | settings)
    local.critic.head.summary.load_state_dict(head)
    expected = rollouts(local)
    local.train()

    data, loss, clip = gradients[0]
    assert (loss, clip) == ("ppo", {"clip_low_threshold": 0.8, "clip_high_threshold": 1.3})
    sent = {(*d.model_input.to_ints(), d.loss_fn_inputs["target_tokens"].data[-1]): d.loss_fn_inputs for d in data}
    for row, (prompt, ids) in enumerate(zip(map(tiny.tokenizer().encode, PROMPTS), completions, strict=True)):
        for ours, theirs in [("advantages", "advantages"), ("old_logps", "logprobs")]:
            wanted = [0.0] * (len(prompt) - 1) + getattr(expected[0], ours)[row, : len(ids)].tolist()
            assert sent[(*prompt, *ids)][theirs].data == pytest.approx(wanted, abs=2e-3)
    assert [adam.learning_rate for (adam,) in steps] == [0, 0.005] and steps[0][0].grad_clip_norm == sum(lengths)


@needs_the_servers_sdk
def test_a_custom_loss_and_a_kl_loss_reach_the_service_with_their_gradient(monkeypatch):
    found = {}

    def record(self, data, loss_of):
        def watched(data, logps):
            found.update(zip((tuple(datum.model_input.to_ints()) for datum in data), logps, strict=True))
            return loss_of(data, logps)

        return send(self, data, watched)

    send = tinker.TrainingClient.forward_backward_custom
    monkeypatch.setattr(tinker.TrainingClient, "forward_backward_custom", record)
    arguments = tiny.replay(tiny.COMPLETIONS) | {"policy_loss_func": lambda logps, *_: logps**2}
    kl = {"kl_placement": "loss", "beta": 0.5}  # k1 times the ratio has slope 1 at the reference
    trained(build(trainer=arguments, critic="none", max_steps=1, **kl))
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    for prompt, ids in tiny.COMPLETIONS.items():
        prompt = tiny.tokenizer().encode(prompt)
        expected = torch.cat([torch.zeros(len(prompt) - 1), 2 * solo_logps(model, prompt, ids)[0] + 0.5])
        assert_close(found[(*prompt, *ids[:-1])].grad, expected, atol=5e-3, rtol=0)


@needs_the_servers_sdk
def test_a_killed_client_resumes_to_the_same_run():
    Path("rewards.py").write_text(
        "import os\n\ndef score(completion_ids, trainer_state, **_):\n"
        "    if str(trainer_state.global_step) == os.environ.get('DIE_AT'):\n        os.kill(os.getpid(), 9)\n"
        "    return [sum(ids) / 50 for ids in completion_ids]\n"
    )
    Path("prompts.txt").write_text("\n".join(PROMPTS * 2))
    flags = f"--model_name_or_path {MODEL} --value_model_name_or_path {tiny.save(tiny.model(), 'critic')} --lora_r 4 "
    flags += (
        "--dataset_name prompts.txt --reward_funcs rewards.py:score --max_steps 8 --save_steps 3 --logging_steps 1 "
    )
    flags += "--max_completion_length 6 --learning_rate 0.01 --bf16 false --output_dir"
    killed = subprocess.run([sys.executable, EXAMPLE, *flags.split(), "cut"], env=os.environ | {"DIE_AT": "4"})
    assert killed.returncode == -9
    main(f"ppo --tinker true {flags} cut --resume_from_checkpoint last".split())
    main(f"ppo --tinker true {flags} whole".split())
    cut, whole = (json.loads(Path(name, "trainer_state.json").read_text())["log_history"] for name in ("cut", "whole"))
    for key in ("objective/scores", "objective/kl", "loss/value", "policy/approx_kl"):
        ours, theirs = ([entry[key] for entry in log if key in entry] for log in (cut, whole))
        assert len(ours) >= 4 and ours == pytest.approx(theirs, abs=1e-4)
    assert json.loads(Path("cut/tinker.json").read_text())["sampler_path"].startswith("tinker://")
    main(["report", "cut", "whole"])
    assert not any(b"tml-secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_an_unknown_model_is_named():
    with pytest.raises(ValueError, match="does not have the model nobody/nothing"):
        build(trainer={"ref_model": "nobody/nothing"})


def test_a_server_that_stops_answering_ends_the_run_and_leaves_its_checkpoint():
    import psutil

    servers = [process for process in psutil.process_iter() if "skyrl.tinker.api" in process.cmdline()]

    def freeze(trainer_state, **kwargs):
        for server in servers if trainer_state.global_step == 2 else ():
            trainer.service._deadline = 3
            server.suspend()
        return likes_a(**kwargs)

    trainer = build(reward=freeze, max_steps=4, save_strategy="steps", save_steps=2)
    try:
        with pytest.raises(OSError, match="did not score within 3 s"):
            trainer.train()
    finally:
        for server in servers:
            server.resume()
    if tinker.__version__ == "0.27.2":
        assert trained(build(max_steps=4), resume_from_checkpoint=True).state.global_step == 4
