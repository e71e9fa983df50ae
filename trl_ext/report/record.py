"""What a run keeps on disk for its report."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
# Hub pushes leave out names that begin with an underscore, and samples hold the user's prompts.
FOLDER = "_report"
LOG, SAMPLES = "log.jsonl", "samples.json"


@dataclass
class RunRecord:
    name: str
    log: list[dict[str, Any]]
    settings: dict[str, Any]
    rollouts: list[dict[str, Any]]

    def curve(self, key: str, over: str = "step") -> tuple[list[float], list[float]]:
        """The logged values of `over` and `key`, from the entries that have both."""
        entries = [entry for entry in self.log if entry.get(key) is not None and entry.get(over) is not None]
        return [entry[over] for entry in entries], [entry[key] for entry in entries]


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
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{record} has format version {header['format_version']}. Upgrade trl-ext to read it.")
    return RunRecord(str(folder), log, header["settings"], rollouts)
