import os
import tempfile

# Set before the libraries are imported. No test needs the network.
os.environ.update(
    HF_DATASETS_CACHE=os.path.join(tempfile.gettempdir(), "trl-ext-test-datasets"),
    HF_HUB_OFFLINE="1",
    HF_MODULES_CACHE=os.path.join(tempfile.gettempdir(), "trl-ext-test-modules"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    OMP_NUM_THREADS="1",
    TINKER_TELEMETRY="0",
)

import pytest
import tiny
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model_path(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "model")
