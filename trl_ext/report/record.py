"""What a run keeps on disk for its report."""

import json
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from ..files import check_format

FORMAT_VERSION = 1
# Hub pushes leave out names that begin with an underscore, and samples hold the user's prompts.
FOLDER = "_report"
LOG, SAMPLES = "log.jsonl", "samples.json"
SAMPLED = "demo/sampled_scores"


@dataclass
class RunRecord:
    name: str
    log: list[dict[str, Any]]
    settings: dict[str, Any]
    rollouts: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self.log = [entry | _derived(entry, "") | _derived(entry, "eval_") for entry in self.log]

    @property
    def is_online(self) -> bool:
        return any("reward" in entry or "completions/mean_length" in entry for entry in self.log)

    def curve(self, key: str, over: str = "step") -> tuple[list[float], list[float]]:
        """The logged values of `over` and `key`, from the entries in which both are finite."""
        entries = [entry for entry in self.log if _is_number(entry.get(key)) and _is_number(entry.get(over))]
        return [entry[over] for entry in entries], [entry[key] for entry in entries]


def _is_number(value: float | None) -> bool:
    return value is not None and isfinite(value)


def _derived(entry: dict[str, Any], prefix: str) -> dict[str, float]:
    """The figures that the report shows for every trainer, where an entry has only their parts."""
    known = {key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)}
    derived = {}
    parts = [known[key] for key in ("objective/scores", "objective/token_rewards") if _is_number(known.get(key))]
    if parts and not _is_number(known.get("reward")):
        derived["reward"] = sum(parts)
    # GRPO logs its KL for each token, and PPO for each completion.
    if "objective/kl" not in known and None not in (known.get("kl"), known.get("completions/mean_length")):
        derived["objective/kl"] = known["kl"] * known["completions/mean_length"]
    if known.get("completions/clipped_ratio") is not None:
        derived["eos_rate"] = 1 - known["completions/clipped_ratio"]
    return {prefix + key: value for key, value in derived.items()}


def read_run(folder: str | Path) -> RunRecord:
    """An output folder's record, or failing that the newest `trainer_state.json` in it."""
    record = Path(folder, FOLDER)
    states = [*Path(folder).glob("trainer_state.json"), *Path(folder).glob("checkpoint-*/trainer_state.json")]
    if not (record / LOG).exists() and not states:
        raise FileNotFoundError(f"{folder} holds no run: it has neither {FOLDER}/{LOG} nor a trainer_state.json.")
    try:
        if not (record / LOG).exists():
            newest = max((json.loads(path.read_bytes()) for path in states), key=lambda state: state["global_step"])
            return RunRecord(str(folder), newest["log_history"], {}, [])
        # What follows the last line break is a line that the run has not finished writing.
        header, *log = map(json.loads, (record / LOG).read_bytes().split(b"\n")[:-1])
        rollouts = json.loads((record / SAMPLES).read_bytes()) if (record / SAMPLES).exists() else []
    except ValueError as error:
        raise ValueError(f"The record of the run in {folder} is damaged: {error}") from error
    check_format(record, header["format_version"], FORMAT_VERSION)
    return RunRecord(str(folder), log, header["settings"], rollouts)
