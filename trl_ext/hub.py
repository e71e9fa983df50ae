"""Uploading named files, less what they say about the machine that made them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

# The pickled settings and peft's blank card hold local paths.
_PRIVATE = ("training_args.bin", "README.md")
# Left by an earlier push, these would be loaded in the place of the new model, or into it.
_STALE = [
    f"{folder}{name}"
    for folder in ("", "critic/backbone/")
    for name in ("config.json", "model.safetensors", "model.safetensors.index.json", "adapter_config.json")
] + ["adapter_model.safetensors", "chat_template.jinja", "critic/value_head.safetensors"]

Upload = dict[str, Path | bytes]


def is_private(name: str) -> bool:
    return Path(name).name in _PRIVATE


def publishable(folder: Path, names: Iterable[str], prefix: str = "") -> Upload:
    """What to upload for the files `names` of `folder`, by path in the repository."""
    return {prefix + name: _content(folder / name) for name in names if not is_private(name)}


def upload(repo_id: str, files: Upload, token: str | None, revision: str | None = None, **commit: Any) -> CommitInfo:
    """Commit a model's `files` in the place of any earlier model's. `commit` goes to `HfApi.create_commit`."""
    api = HfApi(token=token)
    try:
        stale = api.get_paths_info(repo_id, [name for name in _STALE if name not in files], revision=revision)
    except RevisionNotFoundError:
        stale = []
        if revision:
            api.create_branch(repo_id, branch=revision)
    changes: list[CommitOperation] = [CommitOperationDelete(found.path) for found in stale]
    changes += [CommitOperationAdd(name, content) for name, content in files.items()]
    return api.create_commit(repo_id, changes, revision=revision, **commit)


def _content(path: Path) -> Path | bytes:
    if not path.name.endswith("config.json"):
        return path
    cleaned = json.loads(text := path.read_bytes(), object_hook=_without_folders)
    return path if cleaned == json.loads(text) else json.dumps(cleaned, indent=2).encode()


def _without_folders(config: dict[str, Any]) -> dict[str, Any]:
    paths = {key: Path(x) for key, x in config.items() if key.endswith(("_path", "_file")) and isinstance(x, str)}
    return config | {key: path.name for key, path in paths.items() if path.is_absolute()}
