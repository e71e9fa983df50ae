"""Pushes through the real client to a small server on loopback, then loads what arrived."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import huggingface_hub
import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from test_value_models import IDS, with_head
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from trl_ext import AutoModelForCausalLMWithValueHead, ValueModel


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        repository = f"http://127.0.0.1:{self.server.server_port}/me/model"
        if self.path.endswith("/create"):
            answer = {"url": repository}
        elif "/preupload/" in self.path:
            answer = {
                "files": [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
            }
        elif "/paths-info/" in self.path:
            there = [name for name in parse_qs(body.decode())["paths"] if Path("arrived", name).exists()]
            answer = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in there]
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    Path("arrived", line["value"]["path"]).unlink()
            for file in [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]:
                Path("arrived", file["path"]).parent.mkdir(parents=True, exist_ok=True)
                Path("arrived", file["path"]).write_bytes(base64.b64decode(file["content"]))
            answer = {"commitUrl": f"{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("transformers.trainer.hf_api", huggingface_hub.HfApi)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield
        server.shutdown()


@pytest.mark.parametrize("model_class", [AutoModelForCausalLMWithValueHead, ValueModel])
def test_a_value_head_model_is_pushed_whole(model_class):
    model = with_head(model_class(tiny.model()))
    model.push_to_hub("me/model")
    assert_close(model_class.from_pretrained("arrived")(IDS), model(IDS))


def test_a_trainer_pushes_the_policy_the_critic_and_a_card_but_no_checkpoint():
    trainer = tiny.trained(tiny.ppo(hub_model_id="me/model", save_strategy="steps"))
    trainer.push_to_hub()
    with torch.no_grad():
        assert_close(AutoModelForCausalLM.from_pretrained("arrived")(IDS).logits, trainer.model(IDS).logits)
        assert_close(ValueModel.from_pretrained("arrived")(IDS), trainer.critic.model(IDS))
    assert "trained with PPO" in Path("arrived/README.md").read_text()
    assert Path("arrived/tokenizer.json").exists() and not list(Path("arrived").glob("checkpoint*"))


def test_an_adapter_arrives_with_its_settings_and_without_prompts_or_the_token(model_path):
    settings = {"hub_model_id": "me/model", "hub_token": "hf_secret", "missing_eos_penalty": 0.25}
    trainer = tiny.trained(tiny.ppo(model_path, trainer={"peft_config": LoraConfig(task_type="CAUSAL_LM")}, **settings))
    trainer.push_to_hub()
    assert_close(AutoPeftModelForCausalLM.from_pretrained("arrived")(IDS).logits, trainer.model(IDS).logits)
    assert_close(ValueModel.from_pretrained("arrived")(IDS), trainer.critic.model(IDS))
    card = Path("arrived/README.md").read_text()
    assert '"missing_eos_penalty": 0.25' in card and '"critic": "separate"' in card
    assert Path("out/_report/samples.json").exists() and not Path("arrived/_report").exists()
    assert not any(b"hf_secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_push_during_training_brings_the_checkpoints_critic():
    trainer = tiny.trained(tiny.ppo(hub_model_id="me/model", push_to_hub=True, save_strategy="steps", save_steps=4))
    assert_close(ValueModel.from_pretrained("arrived")(IDS), trainer.critic.model(IDS))


def test_a_failed_push_loses_nothing(monkeypatch):
    trainer = tiny.trained(tiny.ppo(hub_model_id="me/model"))
    monkeypatch.setattr(Hub, "do_POST", lambda self: self.send_error(403))
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError):
        trainer.push_to_hub()
    assert_close(AutoModelForCausalLM.from_pretrained("out")(IDS).logits, trainer.model(IDS).logits)
    assert_close(ValueModel.from_pretrained("out")(IDS), trainer.critic.model(IDS))


def test_a_save_that_pushes_writes_the_model_once(monkeypatch):
    trainer, writes = tiny.ppo(push_to_hub=True, hub_model_id="me/model"), []
    save = trainer.model.save_pretrained
    monkeypatch.setattr(trainer.model, "save_pretrained", lambda *args, **kwargs: writes.append(save(*args, **kwargs)))
    trainer.save_model()
    assert len(writes) == 1
    assert Path("arrived/model.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint"])
def test_a_push_holds_only_this_runs_model_and_no_secret_or_local_path(strategy, model_path, tmp_path):
    def build(**settings):
        settings |= {"output_dir": str(tmp_path / "out"), "model_init_kwargs": {"token": "hf_secret"}}
        return tiny.ppo(model_path, trainer={"peft_config": LoraConfig(task_type="CAUSAL_LM")}, **settings)

    tiny.trained(tiny.ppo()).save_model()
    for name in (".env", "README.md", "notes.txt"):
        Path("out", name).write_text("private")
    pushing = {"hub_model_id": "me/model", "push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True}
    trainer = tiny.trained(build(log_completions=True, save_strategy="steps", save_steps=2, **pushing))
    Path("out/critic").mkdir(exist_ok=True)
    Path("out/critic/notes.txt").write_text("private")
    trainer.save_model()

    assert {path.name for path in Path("arrived").iterdir()} - {"last-checkpoint"} == {
        *("README.md", "adapter_config.json", "adapter_model.safetensors", "critic"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    for path in filter(Path.is_file, Path("arrived").rglob("*")):
        assert not any(word in path.read_bytes() for word in (b"private", bytes(tmp_path))), path
    assert not any(b"hf_secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert "hf_secret" not in trainer.args.to_json_string() and Path("out/README.md").read_text() == "private"
    if strategy == "checkpoint":
        assert tiny.trained(build(max_steps=6), resume_from_checkpoint="arrived/last-checkpoint").state.global_step == 6


def test_a_full_model_replaces_an_adapter_on_the_hub(model_path):
    for arguments in ({"peft_config": LoraConfig(task_type="CAUSAL_LM")}, {}):
        trainer = tiny.trained(tiny.ppo(model_path, trainer=arguments, hub_model_id="me/model"))
        trainer.push_to_hub()
    assert_close(AutoModelForCausalLM.from_pretrained("arrived")(IDS).logits, trainer.model(IDS).logits)
    assert_close(ValueModel.from_pretrained("arrived")(IDS), trainer.critic.model(IDS))
