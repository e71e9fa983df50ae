"""The value head, and the files that hold one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..files import check_format
from .loading import find_file

FORMAT_VERSION = 1
CRITIC_FOLDER = "critic"
HEAD_FILE = "value_head.safetensors"
# One level down, or transformers would resume a critic's adapter into the policy.
BACKBONE_FOLDER = f"{CRITIC_FOLDER}/backbone"
_PREFIX = "v_head."
_WEIGHT = "v_head.summary.weight"


class ValueHead(nn.Module):
    """A float32 linear map from hidden states (..., H) to values (..., 1). A new one gives 0 everywhere."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.0)
        self.summary = nn.utils.skip_init(nn.Linear, hidden_size, 1, dtype=torch.float32)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    @classmethod
    def from_weights(cls, weight: Tensor, bias: Tensor | None) -> Self:
        if len(weight) != 1:
            raise ValueError(f"A value head has one output, but this model's head has {len(weight)}.")
        head = cls(weight.size(1))
        head.summary.load_state_dict({"weight": weight, "bias": torch.zeros(1) if bias is None else bias})
        return head

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return self.summary(self.dropout(hidden.to(self.summary.weight)))

    def save(self, folder: str | Path, separate: bool) -> None:
        """Write the head under `folder`, noting whether it reads a `separate` backbone or the model in `folder`."""
        path = Path(folder, CRITIC_FOLDER, HEAD_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {"format_version": str(FORMAT_VERSION), "critic": "separate" if separate else "shared"}
        save_file(self.state_dict(prefix=_PREFIX), path, metadata)


@dataclass
class SavedHead:
    head: ValueHead
    separate: bool


def read_head(source: str, **kwargs: Any) -> SavedHead | None:
    """The value head in a folder or Hub repository, as written by us, LLaMA-Factory or TRL up to 1.12."""
    for name in (f"{CRITIC_FOLDER}/{HEAD_FILE}", HEAD_FILE):
        if path := find_file(source, name, **kwargs):
            return _read_file(path)
    for name in ("model.safetensors", "pytorch_model.bin"):
        if index := find_file(source, f"{name}.index.json", **kwargs):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            names = sorted({shard for key, shard in shards.items() if key.startswith(_PREFIX)})
        else:
            names = [name]
        paths = [path for name in names if (path := find_file(source, name, **kwargs))]
        if index or paths:  # a model may have both formats, and one is enough to download
            return _read_file(*paths)
    return None


def _read_file(*paths: str) -> SavedHead | None:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        if path.endswith(".bin"):
            tensors |= torch.load(path, map_location="cpu", weights_only=True)
            continue
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors |= {key: file.get_tensor(key) for key in file.keys() if key.startswith(_PREFIX)}  # noqa: SIM118
    if _WEIGHT not in tensors:
        return None
    check_format(Path(paths[0]), int(metadata.get("format_version", 0)), FORMAT_VERSION)
    head = ValueHead.from_weights(tensors[_WEIGHT], tensors.get("v_head.summary.bias"))
    return SavedHead(head, separate=metadata.get("critic") == "separate")
