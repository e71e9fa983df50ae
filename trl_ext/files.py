"""Small things to do with files."""

from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """Write a file that a reader sees whole or not at all."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def check_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"{path} has format version {version}. Upgrade trl-ext to read it.")
