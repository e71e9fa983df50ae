"""An output folder, in which a run replaces only what it wrote itself."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

import filelock
import xxhash
from tqdm import tqdm

from .files import check_format, files_in, write_whole
from .terminal import inert

FORMAT_VERSION = 1
CARD, CARD_MARK = "README.md", "Trained with trl-ext."
_RECORD, _LOCK, _UNFINISHED, _FINISHED = "_run.json", "_run.lock", "_saving", "_saved"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# A folder does not load without one of these, so they are the first to go and the last to come.
_ENTRIES = ("config.json", "adapter_config.json", "tinker.json")
_WEIGHTS = ("model.safetensors*", "model-*-of-*.safetensors", "adapter_model.*", "pytorch_model*.bin*")
# A loader would mix any of these into a model that is saved beside them.
_MODEL = (
    *(*_ENTRIES, *_WEIGHTS, "critic", "value_head.safetensors", "generation_config.json", "training_args.bin"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_RESULTS = ("trainer_state.json", *(f"{split}_results.json" for split in ("train", "eval", "test", "all")))
_LOGS = ("_report", "completions/completions_*.parquet")
# Releases before the record left one of these.
_SIGNS_OF_A_RUN = (_RECORD, "_report/log.jsonl", "checkpoint-*/trl_ext_checkpoint.json")


@dataclass
class _Record:
    """Which run has the folder, the files and step of the model that it saved, and the hash of its card."""

    run: str = ""
    files: list[str] = field(default_factory=list)
    step: int = 0
    card: str = ""

    @classmethod
    def read(cls, folder: Path) -> "_Record":
        if not (path := folder / _RECORD).exists():
            return cls()
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it to go on.") from error
        check_format(path, values.pop("format_version"), FORMAT_VERSION)
        return cls(**values)

    def write(self, folder: Path) -> None:
        write_whole(folder / _RECORD, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2))


class RunFolder:
    """The folder at `path`, as one run sees it. Only the process that saves may change it."""

    def __init__(self, path: str | Path, run: str | None = None) -> None:
        self.path, self.run = Path(path), run or uuid.uuid4().hex
        self._resumed_at: int | None = None

    @property
    def staging(self) -> Path:
        """Where a save is written before it is put in place."""
        return self.path / _UNFINISHED

    @property
    def model_files(self) -> list[str]:
        return _Record.read(self.path).files

    def is_at(self, path: str | Path) -> bool:
        return Path(path).resolve() == self.path.resolve()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from training in the folder."""
        try:
            held = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"Another run is training in {self.path}. Choose another `output_dir`.") from None
        with held:
            yield

    def check_usable(self, base_model: str | None, needed_bytes: int) -> None:
        """Refuse a folder that holds someone else's model or an adapter's `base_model`, or that has too little room."""
        self._finish_saving()
        strangers = [*self._matching(*_ENTRIES, *_WEIGHTS, "critic"), *self._checkpoints()]
        if strangers and not self._matching(*_SIGNS_OF_A_RUN):
            raise ValueError(
                f"{self.path} holds {strangers[0]}, which no trl-ext run wrote there. Choose another `output_dir`."
            )
        replaced = {(self.path / name).resolve() for name in (".", *self._checkpoints())}
        if base_model and Path(base_model).resolve() in replaced:
            raise ValueError(
                f"The adapter needs its base model to stay in {base_model}, where this run would replace it. Choose "
                "another `output_dir`."
            )
        if (free := shutil.disk_usage(self.path).free) < needed_bytes:
            raise OSError(
                f"Saving needs {needed_bytes / 1e6:,.1f} MB, and the disk of {self.path} has {free / 1e6:,.1f} MB "
                "free. Make space, or choose another `output_dir`."
            )

    def take_over(self, step: int) -> None:
        """Go on with the run that is in the folder, from `step`."""
        self._finish_saving()
        record = _Record.read(self.path)
        self.run = record.run = record.run or self.run
        self._resumed_at = step
        record.write(self.path)

    def claim(self) -> Path:
        """Make the folder this run's, by moving away what another left in it. Call it before every write."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._finish_saving()
        record = _Record.read(self.path)
        if record.run != self.run:
            if earlier := [*self._model(record), *self._checkpoints(), *self._matching(*_LOGS)]:
                self._set_aside([*earlier, *self._matching(_RECORD)], "The earlier run's files")
            _Record(self.run).write(self.path)
        return self.path

    def prepare_to_save(self, step: int) -> None:
        """Claim the folder. After a resume from an earlier checkpoint, move away the saves that this one would hide."""
        self.claim()
        shutil.rmtree(self.staging, ignore_errors=True)
        if (resumed_at := self._resumed_at) is not None:
            record, later = _Record.read(self.path), self._checkpoints(first=max(step, resumed_at + 1))
            has_later_model = record.step > resumed_at
            if later or has_later_model:
                self._set_aside(self._model(record) * has_later_model + later, "The later saves from before the resume")
            if has_later_model:
                _Record(self.run).write(self.path)
            self._resumed_at = None

    def install_model(self, step: int) -> None:
        """Put the model that is in `staging` in place. Until that is done, it stays whole in `_saved`."""
        (self.staging / CARD).unlink(missing_ok=True)  # peft's blank form
        record, files = _Record.read(self.path), files_in(self.staging)
        in_the_way = {*self._matching(*_MODEL), *filter(self._matching, _top_level(files))}
        if strangers := in_the_way - _top_level(record.files):
            self._set_aside(sorted(strangers), "Files of another model")
        _Record(self.run, files, step, record.card).write(self.staging)
        self.staging.rename(self.path / _FINISHED)
        self._finish_saving()

    def _finish_saving(self) -> None:
        if not (saved := self.path / _FINISHED).exists():
            return
        record = _Record.read(saved)
        for name in sorted({*self.model_files, *record.files}, key=lambda name: name not in _ENTRIES):
            (self.path / name).unlink(missing_ok=True)
        for name in sorted(record.files, key=lambda name: name in _ENTRIES):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(saved / name, self.path / name)
            except OSError:  # not every file system has links
                shutil.copyfile(saved / name, self.path / name)
        record.write(self.path)
        shutil.rmtree(saved.rename(self.staging))

    def write_card(self, text: str) -> None:
        """Write the model card, unless the folder has a README that the user wrote or changed."""
        path = self.claim() / CARD
        record = _Record.read(self.path)
        if not path.exists() or xxhash.xxh3_64_hexdigest(path.read_bytes()) == record.card:
            write_whole(path, text)
            record.card = xxhash.xxh3_64_hexdigest(path.read_bytes())
            record.write(self.path)

    def _matching(self, *patterns: str) -> list[str]:
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def _checkpoints(self, first: int = 0) -> list[str]:
        found = filter(None, map(_CHECKPOINT.fullmatch, self._matching("checkpoint-*")))
        return [match[0] for match in found if int(match[1]) >= first]

    def _model(self, record: _Record) -> list[str]:
        """The saved model's files, with the results and the card that describe it."""
        cards = [name for name in self._matching(CARD) if CARD_MARK.encode() in (self.path / name).read_bytes()]
        return self._matching(*_MODEL, *_top_level(record.files), *_RESULTS) + cards

    def _set_aside(self, names: list[str], what: str) -> None:
        here, names = self.path.resolve(), list(dict.fromkeys(names))
        try:
            home = _move(here, names, here.parent / here.name)
        except OSError:  # the folder is a mounted volume, or its parent is read-only
            home = _move(here, [name for name in names if os.path.lexists(here / name)], here / "_earlier")
        tqdm.write(inert(f"{what} in {self.path} have moved to {home}."))  # around the progress bar


def _top_level(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


def _move(folder: Path, names: list[str], stem: Path) -> Path:
    """Move `names` from `folder` to the first of `stem.1`, `stem.2`, ... that does not exist."""
    home = next(path for number in count(1) if not os.path.lexists(path := Path(f"{stem}.{number}")))
    try:
        for name in names:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(home / name)
    finally:
        if home.is_dir() and not any(home.iterdir()):
            home.rmdir()
    return home
