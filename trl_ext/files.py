"""Files that a reader sees whole or not at all."""

from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(text)
    unfinished.replace(path)
