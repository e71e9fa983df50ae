"""The file by which a resume checks a checkpoint, and itself against the run that wrote it."""

import hashlib
import json
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import torch
import xxhash
from transformers import TrainingArguments

from ..files import check_format, files_in
from ..hub import is_private
from ..rl.schedules import follows_metric
from ..stateful import Plain

FORMAT_VERSION = 1
MANIFEST = "trl_ext_checkpoint.json"
_EDITABLE = (".json", ".md", ".jinja", ".txt")
_UPDATE_SIZE = "`per_device_train_batch_size` x `gradient_accumulation_steps` x processes"
# The place in the data is worked out from these and the step.
_ORDER = (
    *(_UPDATE_SIZE, "generation_batch_size", "num_generations", "num_iterations"),
    *("seed", "data_seed", "shuffle_dataset", "packing"),
)
_RATES = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs")
_SCHEDULES = (*_RATES, *(f"value_{name}" for name in _RATES))
_OTHERS = ("optim", "temperature", "beta", "entropy_coef", "gradient_accumulation_steps")


def settings_to_compare(args: TrainingArguments, processes: int) -> Plain:
    names = [name for name in (*_ORDER, *_SCHEDULES, *_OTHERS) if hasattr(args, name)]
    values = {name: getattr(value := getattr(args, name), "value", value) for name in names}
    values["optim"] = values["optim"].removesuffix("_fused")
    values[_UPDATE_SIZE] = args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
    return json.loads(json.dumps(values, default=str))


@dataclass
class Manifest:
    """
    Attributes:
        identity: What kind of run it was.
        state: The trainer's own plain values.
        files, checksums: Each file's size, and the XXH3 hash of the binary ones.
    """

    identity: Plain
    state: Plain
    settings: Plain = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        # A resume needs none of the files that a push leaves out.
        self.files = {name: (folder / name).stat().st_size for name in files_in(folder) if not is_private(name)}
        self.checksums = {name: _checksum(folder / name) for name in self.files if not name.endswith(_EDITABLE)}
        (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2))

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{folder} is not a trl-ext checkpoint: cannot read its {MANIFEST}.") from error
        check_format(folder, values.pop("format_version"), FORMAT_VERSION)
        manifest = cls(**values)
        # Up to 0.3.0, a checkpoint had its settings only in a pickle, and pooled all its scores.
        manifest.settings = manifest.settings or _pickled_settings(folder)
        if pooled := manifest.state.pop("reward_stats", None):
            rollouts = [[pooled[name] for name in ("count", "mean", "var")]] if pooled["count"] else []
            manifest.state["reward_scale"] = {"scores": rollouts, "totals": rollouts}
        return manifest

    def check_identity(self, folder: Path, identity: Plain) -> None:
        for name, ours in identity.items():
            if (theirs := self.identity.get(name, ours)) != ours:
                raise ValueError(f"{folder} is from another run: its {name} is {theirs!r}, and ours is {ours!r}.")

    def check_files(self, folder: Path) -> None:
        for name, size in self.files.items():
            if not _is_whole(folder / name, size):
                raise ValueError(f"{folder} is damaged: {name} is missing or cut short. Resume from an earlier one.")
        for name, checksum in self.checksums.items():
            if _checksum(folder / name) != checksum:
                raise ValueError(f"{folder} is damaged: {name} has changed. Resume from an earlier one.")

    def check_settings(self, folder: Path, args: TrainingArguments, reads_data: bool) -> None:
        """Refuse a change to any setting that the saved state is bound to. Every other change takes effect."""
        ours, theirs = settings_to_compare(args, args.world_size), self.settings
        kinds = [side.get(f"{prefix}lr_scheduler_type") for side in (ours, theirs) for prefix in ("", "value_")]
        bound = ["optim", *_ORDER * reads_data, *_SCHEDULES * any(map(follows_metric, kinds))]
        bound += ["temperature"] * any(name.startswith("rollout_") for name in self.files)
        bound += ["beta"] * bool(getattr(args, "kl_target", None))
        bound += ["entropy_coef"] * getattr(args, "use_adaptive_entropy", False)
        if changes := [
            f"{name if name == _UPDATE_SIZE else f'`{name}`'} was {theirs[name]} and is now {ours[name]}"
            for name in bound
            if name in theirs and theirs[name] != ours[name]
        ]:
            raise ValueError(
                f"Cannot resume from {folder}: {'; '.join(changes)}. Put that back, or start a new run with the "
                "checkpoint as its model."
            )


def _is_whole(path: Path, size: int) -> bool:
    if path.is_file() and path.name.endswith("config.json"):  # a push takes local paths out of these
        return path.read_bytes().rstrip().endswith(b"\n}") or path.stat().st_size == size
    return path.is_file() and path.stat().st_size == size


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


class _Inert:
    """Takes the place of every class in a pickle, so that none of their code runs."""

    def __init__(self, value: object = None, *rest: object) -> None:
        self.value = value  # an enumeration's


def _pickled_settings(folder: Path) -> Plain:
    path = folder / "training_args.bin"
    try:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in classes]):
            args = torch.load(path, weights_only=True)
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError):  # the check of the files names any damage
        return {}
    return settings_to_compare(args, processes=max(len(list(folder.glob("rng_state*"))), 1))
