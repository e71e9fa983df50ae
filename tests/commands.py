"""Running a command on a file, and seeing what its model and its rewards were given."""

import json
import pickle
from pathlib import Path

import tiny

from trl_ext.cli import main

SPY = """
import pickle

def note(name, arguments):
    plain = {key: x for key, x in arguments.items() if isinstance(x, list)}
    with open(name, "ab") as file:
        pickle.dump([dict(zip(plain, cells)) for cells in zip(*plain.values())], file)

def spy(**arguments):
    note("spy.calls", arguments)
    return [0.0] * len(arguments["prompts"])

async def later(**arguments):
    note("later.calls", arguments)
    return [0.0] * len(arguments["prompts"])

def each(**arguments):
    note("each.calls", arguments)
    return [[0.0] * len(ids) for ids in arguments["completion_ids"]]
"""
# Like Qwen's, it leaves out any role that it does not know.
TEMPLATE = (
    "{% for t in tools or [] %}tool {{ t.function.name }} {% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ m.role }} {{ m.content }}{% for c in m.tool_calls or [] %} {{ c.function.name }}{% endfor %} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WORDS = [*tiny.WORDS[:-1], "system"]


def chat_model(template=TEMPLATE):
    folder = Path(f"model-{hash(template):x}")
    return str(folder) if folder.exists() else tiny.save(tiny.model(), folder, words=WORDS, template=template)


def jsonl(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def run(command, data, *flags, model=None):
    Path("spies.py").write_text(SPY)
    common = f"--model_name_or_path {model or chat_model()} --max_steps 1 --per_device_train_batch_size 2"
    online = "--max_completion_length 3 --reward_funcs spies.py:spy --critic none --num_iterations 1 --beta 0"
    main([command, "--dataset_name", data, *common.split(), *online.split() * (command == "ppo"), *flags])


def calls(name="spy"):
    """For each call of a reward function, its rows. Evaluation comes first and last."""
    found = []
    with open(f"{name}.calls", "rb") as file:
        while file.peek(1):
            found.append(pickle.load(file))
    Path(f"{name}.calls").unlink()
    return found


def rewarded(data, *flags):
    """All rows as a reward function receives them, sorted by prompt."""
    run("ppo", data, "--dataset_test_split", "train", "--max_steps", "0", *flags)
    return sorted((row for call in calls() for row in call), key=lambda row: row["prompts"])
