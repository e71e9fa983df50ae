import json
from pathlib import Path

import pytest
from datasets import Dataset

from trl_ext.scripts.columns import with_known_names
from trl_ext.scripts.data_files import read_dataset

ROWS = [{"prompt": "NA", "answer": "007"}, {"prompt": "Café, or tea?", "answer": "1.10"}]
CSV = 'prompt,answer\nNA,007\n"Café, or tea?",1.10\n'
FILES = {
    "rows.csv": CSV,
    "ROWS.CSV": ',,\nPrompt,ANSWER,\nNA,007,\n\n,,\n"Café, or tea?",1.10,\n',
    "semicolons.csv": "prompt;answer\nNA;007\n;\nCafé, or tea?;1.10\n",
    "spaced.csv": 'prompt , answer \nNA, 007\n"Café, or tea?", 1.10\n',
    "rows.tsv": "prompt\tanswer\nNA\t007\nCafé, or tea?\t1.10\n",
    "rows.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "rows.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
}


def read(name, streaming=False, split="train", prompt_column=None):
    rows = with_known_names(read_dataset(name, None, streaming, "prompt")[split], prompt_column)
    return [{name: row[name] for name in ("prompt", "answer") if name in row} for row in rows]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_on_windows_keeps_every_cell_as_typed(name, streaming):
    Path(name).write_bytes((FILES[name] + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(name, streaming) == ROWS


def test_folders_globs_parquet_and_lines_of_text():
    Path("data").mkdir()
    for split in ("train", "test"):
        Path(f"data/{split}.csv").write_text(CSV)
    Dataset.from_list(ROWS).to_parquet("rows.parquet")
    Dataset.from_list(ROWS).save_to_disk("saved")
    assert read("data") == read("data", split="test") == read("rows.parquet") == read("saved") == ROWS
    assert read("data/*.csv") == ROWS * 2
    assert read("data", prompt_column="Answer")[0]["prompt"] == "007"
    Path("lines.txt").write_bytes("NA\r\n\r\nCafé, or tea?".encode("utf-8-sig"))
    assert read("lines.txt") == [{"prompt": row["prompt"]} for row in ROWS]


def test_an_edited_file_is_read_again_and_a_date_stays_text():
    for answer in ("2024-05-01", "2024-05-02"):
        Path("rows.csv").write_text(f"prompt,answer\na,{answer}")
        Path("rows.jsonl").write_text(json.dumps({"prompt": "a", "answer": answer}))
        assert read("rows.csv") == read("rows.jsonl") == [{"prompt": "a", "answer": answer}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", b"prompt\nHello, world\n", r"Line 2 of rows\.csv has 2 cells"),
        ("rows.csv", b"My prompts,\nprompt,answer\na,b\n", "must name each column"),
        ("rows.csv", b"prompt,prompt\na,b\n", "must name each column once"),
        ("rows.csv", b"", "must name each column"),
        ("rows.csv", b"prompt\n", "has no rows"),
        ("rows.csv", b'prompt\n"Hi," she said\n', "Line 2 .* stray quote"),
        ("rows.csv", "prompt\nCafé".encode("cp1252"), "Line 2 .* not UTF-8"),
        ("rows.txt", "Hello".encode("utf-16"), "Line 1 .* not UTF-8"),
        ("rows.jsonl", b'{"prompt": "a"}\n{"prompt": "b\n', "Line 2 .* not JSON"),
        ("rows.jsonl", b"", "has no rows"),
        ("rows.xlsx", b"PK", "must be all of one kind"),
    ],
)
def test_a_file_that_cannot_be_read_as_meant_is_named_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(name)
