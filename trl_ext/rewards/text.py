"""The text of a prompt or completion."""

from typing import Any


def text_of(sample: Any) -> str:
    """Text as it is, or what the last message of a chat says."""
    content = sample if isinstance(sample, str) else sample[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def column(columns: dict[str, Any], name: str, reader: str) -> list[Any]:
    """One of the dataset's columns, out of the keyword arguments of a reward function."""
    if name not in columns:
        raise ValueError(f"`{reader}` compares with the column `{name}`, which the dataset does not have.")
    return columns[name]


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict) and "role" in cell[0]
