from pathlib import Path

import pytest

from trl_ext.scripts.data_files import read_dataset

ROWS = [{"prompt": "NA", "answer": "007"}, {"prompt": "Café, or tea?", "answer": "1.10"}]
CSV = 'prompt,answer\nNA,007\n"Café, or tea?",1.10\n'
JSONL = '{"prompt": "NA", "answer": "007"}\n{"prompt": "Café, or tea?", "answer": "1.10"}\n'


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("name", "text"), [("rows.csv", CSV), ("rows.jsonl", JSONL)])
def test_a_file_saved_on_windows_keeps_every_cell_as_typed(name, text, streaming):
    Path(name).write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert list(read_dataset(name, None, streaming)["train"]) == ROWS


def test_an_unquoted_comma_is_named_and_not_misread():
    Path("rows.csv").write_text("prompt\nHello, world\n")
    with pytest.raises(ValueError, match=r"Line 2 of rows\.csv has 2 cells"):
        read_dataset("rows.csv", None, False)


@pytest.mark.parametrize("text", ["", "My prompts,\nprompt,answer\na,b\n", "prompt, answer\na, b\n", "prompt,\na,\n"])
def test_a_first_line_that_is_no_header_is_named(text):
    Path("rows.csv").write_text(text)
    with pytest.raises(ValueError, match="must name each column"):
        read_dataset("rows.csv", None, False)
