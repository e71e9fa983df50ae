"""What needs no real server. `with_tinker/` has the rest."""

import socket
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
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
