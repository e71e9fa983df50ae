"""Each way of storing the same rows trains the same weights, in the commands and in Python."""

import json
from pathlib import Path

import commands
import pandas as pd
import pytest
import tiny
import torch
from commands import calls, chat_model, jsonl, run
from datasets import Dataset, Features, List, Value
from datasets import Image as Picture
from PIL import Image
from safetensors.torch import load_file
from test_turns_and_images import vision_model
from transformers import AutoModelForSequenceClassification

from trl_ext.data.layouts import examples, in_trls_layout

TRIPLES = [("a b", "c", "d e"), ("f g", "h i", "j"), ("k l", "m", "n"), ("o p", "q r", "s")]


def said(role, text):
    return [{"role": role, "content": text}]


def sharegpt(*texts):
    return [{"from": speaker, "value": text} for speaker, text in zip(("human", "gpt"), texts, strict=False)]


def alpaca(prompt):
    return dict(zip(("instruction", "input"), prompt.split(), strict=True))


def whole(prompt, answer):
    return said("user", prompt) + said("assistant", answer)


PAIR = "user a b <end> assistant", "c <end>", "d e <end>"
SFT = {
    "ShareGPT": lambda p, a, _: {"conversations": sharegpt(p, a)},
    "messages beside prompt": lambda p, a, _: {"prompt": p, "messages": whole(p, a)},
    "a text answer to a chat": lambda p, a, _: {"prompt": said("user", p), "completion": a, "text": "x"},
}
DPO = {
    "UltraFeedback": lambda p, a, b: {
        "prompt": p,
        "chosen": whole(p, a),
        "rejected": whole(p, b),
        "messages": whole(p, a),
    },
    "answers alone": lambda p, a, b: {"prompt": p, "chosen": said("assistant", a), "rejected": said("assistant", b)},
    "no prompt": lambda p, a, b: {"chosen": sharegpt(p, a), "rejected": sharegpt(p, b)},
    "ShareGPT": lambda p, a, b: {
        "conversations": sharegpt(p),
        "chosen": sharegpt(p, a)[1],
        "rejected": sharegpt(p, b)[1],
    },
}


def tokenised(kind, rows, streamed=False, template=commands.TEMPLATE):
    """The text of each token column of the first row, as a trainer built in Python holds it."""
    tokenizer, data = tiny.tokenizer(commands.WORDS, template=template), Dataset.from_list(rows)
    data = data.to_iterable_dataset() if streamed else data
    row = next(iter(tiny.supervised(kind, data=data, trainer={"processing_class": tokenizer}).train_dataset))
    return tuple(tokenizer.decode(ids) for name, ids in row.items() if name.endswith("_ids"))


@pytest.mark.parametrize("streamed", [False, True])
def test_in_python_chats_are_read_in_any_layout(streamed):
    for layout in SFT.values():
        assert tokenised("SFT", [layout(*triple) for triple in TRIPLES], streamed) == (" ".join(PAIR[:2]),)
    for layout in DPO.values():
        assert tokenised("DPO", [layout(*triple) for triple in TRIPLES], streamed) == PAIR


def test_in_python_text_stays_text():
    assert tokenised("SFT", [{"prompt": "a", "completion": " b ", "text": "c"}]) == ("a b <eos>",)
    assert tokenised("SFT", [alpaca("a b") | {"output": "c"}]) == ("a b c <eos>",)


def test_an_answer_goes_on_from_a_prompt_that_ends_in_the_assistants_words():
    row = {"prompt": whole("a", "b"), "completion": said("assistant", " c")}
    assert tokenised("SFT", [row]) == ("user a <end> assistant b c <end>",)


def trained_weights(command, data, *flags):
    folder = f"out{len(list(Path().glob('out*')))}"
    run(command, data, "--output_dir", folder, "--learning_rate", "0.01", *flags)
    return load_file(f"{folder}/model.safetensors")


def chats(p, a, _):
    return {"prompt": said("user", p), "completion": said("assistant", a)}


@pytest.mark.parametrize(
    ("command", "standard", "layouts"),
    [
        ("sft", lambda p, a, _: {"messages": whole(p, a)}, [SFT["ShareGPT"], SFT["messages beside prompt"]]),
        (
            "sft",
            chats,
            [lambda p, a, _: {"prompt": p, "completion": a}, lambda p, a, _: alpaca(p) | {"output": a, "text": "x"}],
        ),
        (
            "dpo",
            lambda p, a, b: {
                "prompt": said("user", p),
                "chosen": said("assistant", a),
                "rejected": said("assistant", b),
            },
            [DPO["UltraFeedback"], lambda p, a, b: {"prompt": p, "chosen": a, "rejected": b}],
        ),
        (
            "ppo",
            chats,
            [
                SFT["ShareGPT"],
                lambda p, a, _: alpaca(p) | {"output": a},
                lambda p, a, _: {"prompt": p, "completion": a},
            ],
        ),
    ],
)
def test_in_the_commands_every_layout_trains_the_same_weights(command, standard, layouts):
    flags = ["--demo_ratio", "1", "--demo_loss_coef", "1"] * (command == "ppo")
    rows = [standard(*triple) for triple in TRIPLES]
    expected = trained_weights(command, jsonl(rows), *flags)
    assert not torch.equal(expected["lm_head.weight"], tiny.model().lm_head.weight)
    pd.DataFrame(rows).map(json.dumps).to_csv("json.csv", index=False)
    pd.DataFrame(rows).to_csv("pandas.csv", index=False)
    files = [jsonl([layout(*triple) for triple in TRIPLES], f"{index}.jsonl") for index, layout in enumerate(layouts)]
    for name in [*files, "json.csv", "pandas.csv"]:
        torch.testing.assert_close(trained_weights(command, name, *flags), expected, atol=0, rtol=0, msg=name)


@pytest.mark.parametrize("command", ["sft", "dpo", "ppo"])
def test_flat_text_is_shown_as_the_model_reads_it_in_every_stage(command, capsys):
    def shown(*flags, prefix="", **options):
        rows = (
            {"prompt": prefix + p, "completion": f" {a}", "chosen": f" {a}", "rejected": f" {b}"} for p, a, b in TRIPLES
        )
        run(command, jsonl(rows), "--max_steps", "0", *flags, **options)
        return capsys.readouterr().out.partition("as the model reads it:\n")[2].splitlines()[0].strip()

    assert shown() == "user a b <end> assistant"
    assert shown("--system_prompt", "x") == "system x <end> user a b <end> assistant"
    assert shown("--raw_text") == shown(model=chat_model(template=None)) == "a b"
    assert shown(prefix="<end> ") == "<end> a b"  # the template has been applied already
    with pytest.raises(SystemExit, match="`--system_prompt` needs prompts that are chats"):
        shown("--raw_text", "--system_prompt", "x")


def test_reward_functions_receive_text_and_a_reward_model_the_chat():
    judge = tiny.model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    flags = f"--reward_model_name_or_path {tiny.save(judge, 'judge')} --token_reward_funcs spies.py:each"
    flags += " --reward_funcs spies.py:spy spies.py:later --system_prompt x"
    run("ppo", jsonl({"prompt": p} for p, _, _ in TRIPLES), *flags.split())
    tokenizer, seen = tiny.tokenizer(commands.WORDS), calls()
    assert seen == calls("later") == calls("each")
    for row in (row for call in seen for row in call):
        assert row["prompts"] in [p for p, _, _ in TRIPLES]
        assert row["completions"] == tokenizer.decode(row["completion_ids"], skip_special_tokens=True)
    (last,) = seen[-1]
    text = f"system x <end> user {last['prompts']} <end> assistant {last['completions']} <end>"
    expected = judge(torch.tensor([tiny.tokenizer().encode(text)])).logits.item()
    results = json.loads(Path("outputs/ppo/eval_results.json").read_text())
    assert results["eval_rewards/judge/mean"] == pytest.approx(expected, abs=0.02)


def test_each_row_has_its_own_tools_and_calls_as_written(capsys):
    def row(name, **arguments):
        call = {"from": "function_call", "value": json.dumps({"name": name, "arguments": arguments})}
        turns = [*sharegpt("a"), call, {"from": "observation", "value": "007"}, sharegpt("", "b")[1]]
        return {"conversations": turns, "tools": [{"type": "function", "function": {"name": name, **arguments}}]}

    rows = [row("f", small=1e-12, third=0.3, code="007"), row("g", other=[1, "1"])]
    assert tokenised("SFT", rows[:1]) == ("tool f user a <end> assistant f <end> tool <unk> <end> assistant b <end>",)
    model = chat_model("{{ tools | tojson }} {{ messages | tojson }} a")
    plain = [{"conversations": sharegpt(f"a {index}", "b")} for index in range(1100)]  # beyond Arrow's first batch
    run("sft", jsonl([rows[0], *plain, rows[1]]), model=model)
    assert capsys.readouterr().out.count('"small": 1e-12, "third": 0.3, "code": "007"}') == 2


@pytest.mark.parametrize("command", ["sft", "dpo", "ppo"])
def test_a_flat_question_about_a_picture_becomes_a_chat(command, capsys):
    for part in vision_model():
        part.save_pretrained("seeing")
    pictures = [Image.new("RGB", (8, 8), (shade, 0, 0)) for shade in range(4)]
    answers = {"chosen": ["x"] * 4, "rejected": ["y"] * 4} if command == "dpo" else {"completion": ["x"] * 4}
    tiny.dataset(["?"] * 4, image=pictures, **answers).to_parquet("rows.parquet")
    run(command, "rows.parquet", model="seeing")
    assert "reads it:\nuser:<image>?<|im_end|>assistant:\n" in capsys.readouterr().out


def test_only_real_pictures_inside_messages_keep_a_dataset_from_being_rewritten():
    def read(part, feature):
        features = Features(conversations=List({"role": Value("string"), "content": List(feature)}))
        data = Dataset.from_list([{"conversations": said("user", [part])}], features)
        return in_trls_layout(data, "train", examples("text"))

    assert read({"image": Image.new("RGB", (2, 2))}, {"image": Picture()}).column_names == ["conversations"]
    assert read({"binary": "a"}, {"binary": Value("string")})[0] == {"messages": said("user", [{"binary": "a"}])}
