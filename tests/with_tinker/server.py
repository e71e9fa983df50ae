"""Starts the server on a tiny model, and runs the tests with SDK 0.27.2 and the installed one. `run` starts this."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE, SKYRL, PORT = Path(__file__).resolve().parent, Path(os.environ["SKYRL_ENV"]), 8765
sys.path.insert(0, str(HERE.parent))
import tiny  # noqa: E402

# Fixed batch sizes, or JAX compiles again for every number of rows that happens to be waiting.
BACKEND = {"max_lora_adapters": 24, "max_lora_rank": 4, "sample_max_num_sequences": 32, "train_micro_batch_size": 8}


def serve(folder, model):
    command = [SKYRL / "bin/uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--host", "127.0.0.1", "--port", PORT]
    command += ["--base-model", model, "--backend", "jax", "--database-url", "sqlite:///sky.db"]
    command += ["--backend-config", json.dumps(BACKEND), "--checkpoints-base", f"{folder}/saved"]
    environment = {"PATH": f"{SKYRL}/bin:{os.environ['PATH']}", "HOME": folder, "UV_PYTHON": f"{SKYRL}/bin/python"}
    environment |= {"JAX_PLATFORMS": "cpu", "UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
    log = Path(folder, "server.log")
    server = subprocess.Popen(
        map(str, command), cwd=folder, env=environment, stdout=log.open("w"), stderr=subprocess.STDOUT
    )
    for _ in range(180):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return server
        if server.poll() is not None:
            break
        time.sleep(1)
    sys.exit(f"The server did not start:\n{log.read_text()}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        full_attention = {"layer_types": ["full_attention"] * 2, "use_sliding_window": False, "sliding_window": None}
        model = tiny.save(tiny.model("qwen3", **full_attention), f"{folder}/policy")
        server = serve(folder, model)
        service = {
            "TINKER_BASE_URL": f"http://127.0.0.1:{PORT}",
            "TINKER_API_KEY": "tml-secret",
            "TINKER_TEST_MODEL": model,
        }
        tests = [sys.executable, "-m", "pytest", HERE, *sys.argv[1:]]
        codes = [
            subprocess.run(tests, env=os.environ | service | sdk).returncode
            for sdk in ({"PYTHONPATH": str(SKYRL / "sdk")}, {})
        ]
        server.terminate()
        if any(codes):
            print(Path(folder, "server.log").read_text()[-3000:])
        sys.exit(max(codes))


if __name__ == "__main__":
    main()
