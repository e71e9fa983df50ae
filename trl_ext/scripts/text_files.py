"""Reading tables and lines with every cell as it was typed. pandas would make 7 of `007`, and nothing of `NA`."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..trainers.prompts import PLACE

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_LONGEST_CELL = 2**31 - 1


def lines(path: str) -> Iterator[str]:
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or any("\udc80" <= character <= "\udcff" for character in set(line)):
                raise ValueError(f"Line {number} of {path} is not UTF-8 text. Save the file as UTF-8.")
            yield line


def text_rows(path: str, column: str) -> Iterator[dict[str, str]]:
    """A row for each line that is not blank."""
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield {column: line.rstrip(), PLACE: f"Line {number} of {path}"}


def json_rows(path: str) -> Iterator[dict[str, Any]]:
    """The objects of a JSON array, or of a file that has one on each line."""
    is_array = next((line for line in lines(path) if line.strip()), "").lstrip().startswith("[")
    for offset, text in enumerate(["".join(lines(path))] if is_array else lines(path)):
        try:
            rows = json.loads(text.rstrip()) if text.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {offset + error.lineno} of {path} is not JSON: {error.msg}.") from None
        yield from rows if isinstance(rows, list) else [rows]


def table_rows(path: str) -> Iterator[dict[str, str]]:
    """The rows of a CSV or TSV file, less the blank ones."""
    csv.field_size_limit(_LONGEST_CELL)
    first = next((line for line in lines(path) if line.strip(',;\t" \n')), "")
    usual = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    delimiter = max(_DELIMITERS, key=lambda mark: (len(next(csv.reader([first], delimiter=mark), [])), mark == usual))
    # A header with spaces after its separators shows that they are layout, and not part of the cells.
    reader = csv.reader(lines(path), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in first)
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
