"""What needs no real server. `with_tinker/` has the rest."""

import json
import socket
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig

from trl_ext import PPOConfig
from trl_ext.remote.tinker import TinkerPPOTrainer
from trl_ext.remote.tinker_service import ServiceError, lora_options

KEY = "tml-" + "secret"


@pytest.fixture
def silent_server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("TINKER_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("TINKER_API_KEY", KEY)
        yield


def build(deadline=20, **settings):
    args = PPOConfig("out", **{"critic": "none"} | settings)
    return TinkerPPOTrainer("policy", tiny.token_sum, args, tiny.dataset(), deadline=deadline)


def test_the_core_imports_neither_tinker_nor_ray():
    code = "import sys, trl_ext.cli.commands; assert not {'tinker', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lora_targets_are_taken_in_whole_groups():
    options = lora_options(
        LoraConfig(r=4, lora_alpha=32, target_modules=["gate_proj", "up_proj", "down_proj", "lm_head"])
    )
    assert options == {"rank": 4, "train_attn": False, "train_mlp": True, "train_unembed": True}
    for change, message in [({"target_modules": ["q_proj"]}, "whole groups"), ({"use_dora": True}, "use_dora")]:
        with pytest.raises(ValueError, match=message):
            lora_options(LoraConfig(lora_alpha=32, **change))


@pytest.mark.parametrize(
    "setting",
    [{"temperature": 0.7}, {"entropy_coef": 0.1}, {"max_approx_kl": 0.1}, {"optim": "sgd"}, {"critic": "shared"}],
)
def test_what_the_service_cannot_do_is_refused(setting, silent_server):
    with pytest.raises(ValueError, match=next(iter(setting))):
        build(**setting)


def test_a_server_that_never_answers_or_a_missing_key_is_named(silent_server, monkeypatch):
    with pytest.raises(ServiceError, match="did not connect within 1 s"):
        build(deadline=1)
    monkeypatch.delenv("TINKER_API_KEY")
    with pytest.raises(ValueError, match="Set TINKER_API_KEY"):
        build()


@pytest.mark.parametrize(("status", "message"), [(401, "refused the key"), (400, r"\[key\]")])
def test_a_refusal_does_not_repeat_the_key(status, message, silent_server, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(status, explain=f"Unknown key {KEY}")

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("TINKER_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(ServiceError, match=message) as raised:
            build()
        server.shutdown()
    assert KEY not in "".join(traceback.format_exception(raised.value))


class EvenService:
    """In the place of a server: a policy that writes "a" and stops, and gives every token the same log-prob."""

    reference = sampler = None

    def __init__(self, model, reference, lora, seed, deadline):
        self.model, self.lora, self.rates, self.loaded = model, lora, [], []

    def sample(self, prompts, max_tokens, stop):
        return [SimpleNamespace(tokens=[7, 0], logprobs=[-1.0, -1.0]) for _ in prompts]

    def logps(self, sampler, rows):
        return [[-1.0] * (len(row) - 1) for row in rows]

    def backward_ppo(self, rows, *rest):
        return list(map(torch.tensor, self.logps(None, rows)))

    def step(self, learning_rate, **adam):
        self.rates.append(learning_rate)

    def save(self):
        return {"state_path": f"tinker://state-{len(self.rates)}", "sampler_path": "tinker://sampler"}

    def load(self, state_path):
        self.loaded.append(state_path)


def test_a_checkpoint_of_0_4_0_goes_on_with_its_schedule_inside_its_rollout(monkeypatch):
    monkeypatch.setattr("trl_ext.remote.tinker.Service", EvenService)
    tiny.save(tiny.model(), "policy")
    trainer = build(bf16=False, max_steps=4, learning_rate=0.4, save_steps=1, max_completion_length=4)
    seen = tiny.rollouts(trainer)
    trainer.train(Path(__file__).parents[1] / "stored/0.4.0-tinker")
    assert trainer.service.loaded == ["tinker://state-1"] and len(seen) == 1
    assert trainer.service.rates == pytest.approx([0.3, 0.2, 0.1])
    assert json.loads(Path("out/checkpoint-4/tinker.json").read_text())["state_path"] == "tinker://state-3"
