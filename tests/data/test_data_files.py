"""Files as people save them, through the command to a reward function."""

import gzip
import json
import os
from pathlib import Path

import commands
import pytest
from commands import calls, jsonl, rewarded, run
from datasets import Dataset

from trl_ext.data import read_dataset

ROWS = [{"prompt": "NA", "answer": "007"}, {"prompt": "Thé, or café?", "answer": "1.10"}]
CSV = 'prompt,answer\nNA,007\n"Thé, or café?",1.10\n'
FILES = {
    "rows.csv": CSV,
    "rows.csv.gz": CSV,
    "ROWS.CSV": ',,\nPrompt,ANSWER,\nNA,007,\n\n,,\n"Thé, or café?",1.10,\n',
    "semicolons.csv": "prompt;answer\nNA;007\n;\nThé, or café?;1.10\n",
    "spaced.csv": 'prompt , answer \nNA, 007\n"Thé, or café?", 1.10\n',
    "rows.tsv": "prompt\tanswer\nNA\t007\nThé, or café?\t1.10\n",
    "rows.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "rows.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented.jsonl.gz": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
STREAMING = pytest.mark.parametrize("flags", [[], ["--dataset_streaming"]], ids=["cached", "streamed"])


def read(name, *flags):
    rows = rewarded(name, *flags)
    return [{"prompt": row["prompts"]} | {key: row[key] for key in ["answer"] if key in row} for row in rows]


@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_on_windows_keeps_every_cell_as_typed(name):
    content = (FILES[name] + "\n").replace("\n", "\r\n").encode("utf-8-sig")
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read(name) == ROWS
    assert not name.endswith(".gz") or read(name, "--dataset_streaming") == ROWS


def test_folders_globs_parquet_and_lines_of_text():
    Path("data").mkdir()
    for name in ("first", "second"):
        Path(f"data/{name}.csv").write_text(CSV)
    Dataset.from_list(ROWS).to_parquet("rows.parquet")
    Dataset.from_list(ROWS).save_to_disk("saved")
    assert read("rows.parquet") == read("saved") == ROWS
    assert read("data") == read("data/*.csv") == [ROWS[0]] * 2 + [ROWS[1]] * 2
    assert read("data", "--prompt_column", "Answer")[0]["prompt"] == "007"
    Path("lines.txt").write_bytes("NA\r\n\r\nThé, or café?".encode("utf-8-sig"))
    assert read("lines.txt") == [{"prompt": row["prompt"]} for row in ROWS]


@pytest.mark.parametrize(("name", "content"), [("notices.txt", "a\nb"), ("license_plates.csv", "prompt\na\nb")])
def test_notes_in_a_folder_are_not_data(name, content):
    Path("data").mkdir()
    Path("data", name).write_text(content)
    for note in ("README.txt", "LICENSE", "README.md", "make.py"):
        Path("data", note).write_text("About these rows")
    assert read("data") == read("data/*") == [{"prompt": "a"}, {"prompt": "b"}]


def test_an_edited_file_is_read_again_and_a_date_stays_text():
    for answer in ("2024-05-01", "2024-05-02"):
        Path("rows.csv").write_text(f"prompt,answer\na,{answer}")
        assert (
            read("rows.csv") == read(jsonl([{"prompt": "a", "answer": answer}])) == [{"prompt": "a", "answer": answer}]
        )


@STREAMING
def test_json_values_of_mixed_types_arrive_as_written(flags):
    values = ["007", 3.1, "3.10", 1e-12, 7, 10**30, 0.3, True, "null", None, [1, "1"], {"a": 1}, {"b": {"c": 0.1}}]
    rows = [{"prompt": f"a {index:02}", "value": x} for index, x in enumerate(values)] + [{"prompt": "b", "late": "1"}]
    found = rewarded(jsonl(rows), *flags)
    assert repr([row["value"] for row in found]) == repr([*values, None])
    assert [row["late"] for row in found] == [None] * len(values) + ["1"]


def test_columns_that_change_far_into_a_file_keep_every_value():
    rows = [{"prompt": "a", "code": "007", "early": "1", "quoted": '"b"'} for _ in range(1000)]
    rows += [{"prompt": "a", "code": 7, "late": "null", "quoted": "[]"} for _ in range(600)]
    found = read_dataset(jsonl(rows))["train"].remove_columns("_place")
    assert list(found) == [{"early": None, "late": None} | row for row in rows]


@pytest.mark.parametrize("name", ["rows.csv", "rows.json", "rows.jsonl"])
def test_a_file_that_is_in_the_cache_is_not_parsed_again(name):
    Path(name).write_text(FILES[name])
    read_dataset(name)
    saved = os.stat(name)
    Path(name).write_bytes(b"\0" * saved.st_size)  # unreadable, but with the size and time that the cache knows
    os.utime(name, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    assert list(read_dataset(name)["train"].remove_columns("_place")) == ROWS


@STREAMING
def test_a_table_with_other_columns_than_the_first_is_refused(flags):
    Path("a.csv").write_text(CSV)
    Path("b.csv").write_text("prompt,solution\na,b\n")
    with pytest.raises(SystemExit, match=r"b\.csv has other columns"):
        run("ppo", "*.csv", *flags)


@STREAMING
def test_no_held_out_prompt_is_trained_on(flags):
    prompts = [f"{first} {second}" for first in "abcd" for second in "efghi"]
    data = jsonl({"prompt": prompt + " " * (copy % 2), "copy": copy} for copy in range(10) for prompt in prompts)
    run("ppo", data, *flags, "--per_device_train_batch_size", "180", "--per_device_eval_batch_size", "64")
    held_out, trained_on, _ = ([row["prompts"].strip() for row in call] for call in calls())
    assert len(held_out) == 20 and len(set(held_out)) == 2
    assert set(trained_on) == set(prompts) - set(held_out)


def test_a_stream_is_shuffled_across_its_shards():
    Path("data").mkdir()
    for shard in range(3):  # each is longer than the shuffle's buffer
        jsonl(({"prompt": f"a {shard}-{row}", "shard": shard} for row in range(1200)), f"data/part{shard}.jsonl")
    run(
        "ppo",
        "data",
        "--dataset_streaming",
        "--per_device_train_batch_size",
        "64",
        "--per_device_eval_batch_size",
        "64",
    )
    assert {row["shard"] for row in calls()[1]} == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", b"prompt\nHello, world\n", r"Line 2 of rows\.csv has 2 cells"),
        ("rows.csv", b"My prompts,\nprompt,answer\na,b\n", "must name each column"),
        ("rows.csv", b"prompt,prompt\na,b\n", "must name each column once"),
        ("rows.csv", b"", "must name each column"),
        ("rows.csv", b"prompt\n", "has no rows"),
        ("rows.csv", b'prompt\na\n"Hi," she said\n', "Line 3 .* stray quote"),
        ("rows.csv", "prompt\nCafé".encode("cp1252"), "Line 2 .* not UTF-8"),
        ("rows.csv", b'prompt\na\n"[{""role"": ""user"", ""content"": ""a""}"', "Line 3 .* not valid JSON"),
        ("rows.csv.gz", gzip.compress(b"prompt\na\nb", mtime=0)[:-9], r"Cannot read rows\.csv\.gz"),
        ("rows.txt", "Hello".encode("utf-16"), "Line 1 .* not UTF-8"),
        ("rows.jsonl", b'{"prompt": "a"}\n{"prompt": "b\n', "Line 2 .* not JSON"),
        ("rows.jsonl", b'{"prompt": "a"}\n{"prompt": "\\ud83d"}', "line 2 .* half of a character"),
        ("rows.jsonl", b'{"prompt": "a"}\n{"prompt": 3.10}', "Row 2 .* must be text"),
        ("rows.jsonl", b'{"prompt": "a"}\n7', "Row 2 .* not an object"),
        ("rows.jsonl", b'{"conversations": [{"from": "Ann", "value": "a"}]}', "Row 1 .* from 'Ann'"),
        ("rows.jsonl", b'{"prompt": [{"role": "Ann", "content": "b"}]}\n' * 2, "'Ann', which the chat template leaves"),
        ("rows.jsonl", b"", "has no rows"),
        ("rows.parquet", b"PK", r"Cannot read rows\.parquet"),
        ("rows.xlsx", b"PK", "must be all of one kind"),
    ],
)
def test_a_file_that_cannot_be_read_as_meant_is_named_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("ppo", name)


@pytest.mark.parametrize(("command", "column"), [("ppo", "prompt"), ("sft", "text")])
def test_a_huge_cell_is_refused_before_it_is_tokenised(command, column):
    with pytest.raises(SystemExit, match=r"Row 2 of rows\.jsonl has a cell of 9,000,000 characters"):
        run(command, jsonl([{column: "a"}, {column: "a " * 4_500_000}, {column: "b"}]))


def test_escape_codes_do_not_reach_the_terminal(capfd):
    codes = "\x1b]0;title\x07\x9b2J"
    model = commands.chat_model()
    run("ppo", jsonl({"prompt": f"{codes} {letter}"} for letter in "abc"), model=model)
    with pytest.raises(SystemExit) as refusal:
        run("ppo", jsonl([{"prompt": ""}], f"{codes}.jsonl"), model=model)
    shown = "".join(capfd.readouterr()) + refusal.value.code
    assert shown.count(r"\x1b]0;title") == 3  # the first prompt, the table and the error
    assert not {"\x07", "\x9b"} & set(shown) and "\x1b]" not in shown
