"""Reading tables and lines with every cell as it was typed. pandas would make 7 of `007`, and nothing of `NA`."""

import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from ..terminal import refusing
from .cells import PLACE, Row, to_json

_COMPRESSIONS: dict[str, Callable[..., IO]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_LONGEST_CELL = 2**31 - 1
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def suffix_of(path: str) -> str:
    """The ending that says how a file is laid out: `.csv` for `rows.csv.gz` too."""
    name = Path(path.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def lines(path: str) -> Iterator[str]:
    opener = _COMPRESSIONS.get(Path(path).suffix.lower(), open)
    with (
        refusing(OSError, EOFError, lzma.LZMAError, zlib.error, about=f"Cannot read {path}"),
        opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        for number, line in enumerate(file, 1):
            if _NOT_TEXT.search(line):
                raise ValueError(f"Line {number} of {path} is not UTF-8 text. Save the file as UTF-8.")
            yield line


def text_rows(path: str, column: str) -> Iterator[Row]:
    """A row for each line that is not blank."""
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield {column: line.rstrip(), PLACE: f"Line {number} of {path}"}


def json_rows(path: str, column: str) -> Iterator[Row]:
    """The objects of a JSON array, or of a file that has one after another. Bare text goes into `column`."""
    rows = (row for value in _json_values(path) for row in (value if isinstance(value, list) else [value]))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict | str):
            raise ValueError(f"Row {number} of {path} is {row!r:.200}, and not an object with named cells.")
        yield ({column: row} if isinstance(row, str) else row) | {PLACE: f"Row {number} of {path}"}


def _json_values(path: str) -> Iterator[object]:
    source, is_first = lines(path), True
    for number, line in enumerate(source, 1):
        try:
            values = _decoded(line, number, path)
        except ValueError:
            if not is_first:
                raise
            values = _decoded(line + "".join(source), number, path)  # the first value goes on beyond its line
        is_first = is_first and not values
        yield from values


def _decoded(text: str, first_line: int, path: str) -> list[object]:
    values, text, end = [], text.rstrip(), 0
    try:
        while end < len(text):
            value, end = _DECODER.raw_decode(text, _SPACE.match(text, end).end())  # type: ignore[union-attr]
            values.append(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {first_line + error.lineno - 1} of {path} is not JSON: {error.msg}.") from None
    if _ESCAPED_SURROGATE.search(text) and _NOT_TEXT.search(to_json(values)):
        raise ValueError(f"The JSON from line {first_line} of {path} has half of a character, such as a cut emoji.")
    return values


def table_rows(path: str) -> Iterator[Row]:
    """The rows of a CSV or TSV file, less the blank ones."""
    csv.field_size_limit(_LONGEST_CELL)
    source, top = lines(path), [""]
    for line in source:
        top.append(line)
        if line.strip(',;\t" \n'):
            break
    first, usual = top[-1], "\t" if suffix_of(path) == ".tsv" else ","
    delimiter = max(_DELIMITERS, key=lambda mark: (len(next(csv.reader([first], delimiter=mark), [])), mark == usual))
    # A header with spaces after its separators shows that they are layout, and not part of the cells.
    is_spaced = f"{delimiter} " in first
    reader = csv.reader(chain(top[1:], source), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(rows, [])]
        named = [name for name in header if name]
        if not named or len(set(named)) < len(named):
            raise ValueError(f"The first line of {path} must name each column once, not {header}.")
        for cells in rows:
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            unnamed = [cell for index, cell in enumerate(cells) if index >= len(header) or not header[index]]
            if len(row) < len(named) or any(unnamed):
                raise ValueError(
                    f"Line {reader.line_num} of {path} has {len(cells)} cells under the header {header}. The first "
                    f"line must name each column, and text that holds {_DELIMITERS[delimiter]} needs quotes."
                )
            yield row | {PLACE: f"Line {reader.line_num} of {path}"}
    except csv.Error as error:
        raise ValueError(
            f"Line {reader.line_num} of {path} has a stray quote ({error}). Quote a whole cell, and double any quote "
            "inside it."
        ) from None
