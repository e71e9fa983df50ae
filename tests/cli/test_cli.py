"""`trl-ext`, from files to a report."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import PROMPTS, ppo, supervised, trained

from trl_ext.cli import main
from trl_ext.report.diagnosis import diagnose
from trl_ext.report.record import RunRecord
from trl_ext.trainers.recorder import _pieces

RECIPES = Path(__file__).parents[2] / "examples/recipes"
METRIC = """
import datasets
import evaluate

class Length(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        return evaluate.MetricInfo("", "", features=datasets.Features(predictions=text, references=text))

    def _compute(self, predictions, references):
        return {"reference_length": len(references[0])}
"""


@pytest.fixture
def run(model_path):
    Path("helper.py").write_text("def length(text):\n    return len(text)\n")
    Path("rewards.py").write_text(
        "from helper import length\n\ndef long(completions, **_):\n    return list(map(length, completions))\n"
    )
    common = f"--model_name_or_path {model_path} --max_steps 2 --per_device_train_batch_size 4 --logging_steps 1"
    online = "--max_completion_length 4 --reward_funcs rewards.py:long"

    def run(command, flags):
        main(f"{command} {common} {online if command in ('ppo', 'grpo') else ''} {flags}".split())

    return run


def test_help_imports_nothing_heavy():
    code = "import atexit, sys, trl_ext.cli; atexit.register(lambda: print('torch' in sys.modules)); trl_ext.cli.main()"
    output = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert "report" in output and output.endswith("False\n")


def test_a_messy_file_trains_the_same_weights_as_a_clean_one(run):
    Path("clean.csv").write_text("\n".join(["prompt", *PROMPTS]))
    Path("messy.csv").write_text("\r\n;\r\n".join(["Question;Id", *(f"{p};007" for p in PROMPTS)]), "utf-8-sig")
    run("ppo", "--dataset_name clean.csv --output_dir clean")
    run("ppo", "--dataset_name messy.csv --output_dir messy --prompt_column question")
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("clean", "messy")), atol=0, rtol=0)


def test_each_trainer_runs_from_a_file_and_resumes(run):
    tiny.dataset(completion=tiny.ANSWERS, gold=["abc"] * 8).to_csv("rows.csv")
    tiny.dataset(Chosen=tiny.ANSWERS, Rejected=tiny.ANSWERS[::-1]).to_json("pairs.json")
    Path("length.py").write_text(METRIC)
    metric = "--reward_funcs rewards.long metric:length.py --eval_metrics length.py --reference_column gold"
    for command, flags in [
        ("grpo", f"rows.csv --num_generations 2 {metric}"),
        ("sft", "rows.csv"),
        ("dpo", "pairs.json"),
    ]:
        run(command, f"--dataset_name {flags} --use_peft")
        run(command, f"--dataset_name {flags} --use_peft --max_steps 3 --resume_from_checkpoint last")
        assert json.loads(Path(f"outputs/{command}/trainer_state.json").read_text())["global_step"] == 3
    results = json.loads(Path("outputs/grpo/eval_results.json").read_text())
    assert results["eval_reference_length"] == results["eval_rewards/length/mean"] == 3
    main(["report", "outputs/grpo", "outputs/sft", "outputs/dpo/checkpoint-3"])
    assert "Preference accuracy" in Path("report.html").read_text()


@pytest.mark.parametrize("recipe", ["rlhf", "verifiable"])
def test_the_recipes_run(recipe, run):
    tiny.dataset(PROMPTS * 10).to_json("rows.jsonl")
    run("ppo", f"--config {RECIPES}/{recipe}.yaml --dataset_name rows.jsonl --critic_warmup_steps 0")
    assert "value/explained_variance" in Path("outputs/ppo/trainer_state.json").read_text()


@pytest.mark.parametrize(
    ("command", "name", "content", "message"),
    [
        ("ppo", "a.csv", "prompt,n\na,1\n\nb,2\n,3\nc,4", "Line 5 of a.csv has an empty prompt"),
        ("ppo", "a.txt", "a\nb\n" + "c " * 70, r"Line 3 of a.txt .* has 73 tokens"),
        (
            "ppo",
            "a.jsonl",
            '{"prompt": "a"}\n{"prompt": null}\n{"prompt": "a"}',
            "Row 2 of a.jsonl has an empty prompt",
        ),
        ("ppo", "a.csv", "question\na\nb", r"only \['question'\].*--prompt_column"),
        ("ppo", "a.jsonl", '{"input_ids": [7]}\n' * 2, "Decode `input_ids`"),
        ("ppo", "a.csv --reward_funcs rewards.py:short", "prompt\na\nb", "rewards.py has no function `short`"),
        ("ppo", "a.csv --reward_funcs rewards.py", "prompt\na\nb", "must be `file.py:function`"),
        ("sft", "a.csv", "prompt,completion\na,b\n,c", "Line 3 of a.csv has an empty `prompt`"),
        ("dpo", "a.csv", "prompt,chosen\na,b\nc,d", "needs one of these sets"),
        ("ppo", "a.csv --reward_funcs no.such.score", "prompt\na\nb", "module `no.such`, which cannot be found"),
        ("ppo", "a.csv --max_step 2", "", r"Unknown flag: --max_step\. Did you mean --max_steps\?$"),
        ("sft", "a.csv --learning_rate fast", "", "--learning_rate.*: invalid float value: 'fast'$"),
        ("sft", "a.csv --config", "", "`--config` needs a YAML file"),
        ("sft", "a.csv --config none.yaml", "", "No such file.*none.yaml"),
        ("dpo", "a.csv --loss_type mine", "prompt,chosen,rejected\na,b,c\nd,e,f", "loss type: mine"),
        ("dpo", "a.csv --model_name_or_path ./none", "prompt,chosen,rejected\na,b,c\nd,e,f", "none"),
        ("grpo", "a.csv --num_generations 3", "", "divisible"),
        ("ppo", "a.csv --per_device_train_batch_size 0", "", "`per_device_train_batch_size` must be at least 1"),
        ("ppo", "a.yaml --config=a.yaml", "learning_rat: 1", "Unknown key.*learning_rat. Did you mean learning_rate"),
        ("ppo", "a.yaml --config a.yaml", "save_steps: [1]", "`save_steps` must be a number"),
        ("ppo", "a.yaml --config a.yaml", "num_iterations: 1.5", "`num_iterations` must be a whole number"),
        ("ppo", "a.yaml --config a.yaml", "beta: [1\nlam: 2", "a.yaml.*line 2"),
        ("sft", "a.csv --do_train false --resume_from_checkpoint last", "", "cannot resume or push"),
    ],
)
def test_bad_input_ends_with_one_line_that_names_it(command, name, content, message, run):
    Path(name.split()[0]).write_text(content)
    with pytest.raises(SystemExit, match=message) as refusal:
        run(command, f"--dataset_name {name}")
    assert "\n" not in refusal.value.code


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_own_data_without_a_reward_is_refused(command):
    with pytest.raises(SystemExit, match="Your own data needs a reward"):
        main([command, "--dataset_name", "prompts.csv"])


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("ppo", "--max_steps 0 --dataset_streaming"),
        ("grpo", "--do_train false --num_generations 2 --log_completions"),
        ("sft", "--max_steps -1 --num_train_epochs 0"),
        ("dpo", "--max_steps 0"),
    ],
)
def test_a_run_that_is_told_not_to_train_only_evaluates(command, flags, run, capsys):
    tiny.dataset(completion=tiny.ANSWERS, chosen=tiny.ANSWERS, rejected=tiny.ANSWERS[::-1]).to_csv("rows.csv")
    run(command, f"--dataset_name rows.csv {flags}")
    output = capsys.readouterr().out
    assert "as it is" in output and "Nothing was trained" in output and "grad_norm" not in output
    assert not Path("outputs").exists()
    assert command != "dpo" or "0.693" in output  # ln 2, since the policy is still its reference


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_text_as_text():
    hostile = tiny.tokenizer([*tiny.WORDS[:-1], '"><script>alert(1)</script>'])
    rollout = tiny.replay({prompt: [len(prompt) + 7, 31, 0] for prompt in PROMPTS})
    trained(ppo(trainer=rollout | {"processing_class": hostile}, output_dir="<i>run"))
    trained(ppo(kind="GRPO", num_generations=2, beta=0.1))
    trained(supervised("SFT", output_dir="sft"))
    main(["report", "<i>run", "out", "sft", "-o", "pages/report.html"])
    page = Page("pages/report.html")
    assert '"><script>alert(1)</script>' in page.text and "<i>run" in page.text
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 9 and all(image["src"].startswith("data:") for image in images)
    assert any("value" in attributes.get("title", "") for _, attributes in page.tags)
    with pytest.raises(SystemExit, match="holds no run"):
        main(["report", "pages"])


def test_a_character_split_over_tokens_is_shown_whole():
    from test_turns_and_images import byte_tokenizer

    tokenizer = byte_tokenizer("")
    assert _pieces(tokenizer.encode("a é"), tokenizer) == ["a", " ", "", "é"]


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({}, None),
        ({"objective/kl": [1, 2, 30, 90]}, "Runaway KL"),
        ({"objective/kl": [0, -1, -2, -5]}, "Negative KL"),
        ({"value/explained_variance": [0.0] * 4}, "The critic explains nothing"),
        ({"completions/clipped_ratio": [0.9] * 4}, "Most answers are truncated"),
        ({"entropy": [3, 1, 0.5, 0.1]}, "Entropy collapsed"),
        ({"objective/scores": [0] * 4}, "The reward never varies"),
        ({"objective/scores": [3, 2, 1, 0]}, "The reward is not rising"),
        ({"loss": [1, 1, 1, float("nan")]}, "Numbers overflowed"),
    ],
)
def test_the_report_names_what_looks_wrong(change, title):
    healthy = {"objective/scores": [0, 1, 2, 3], "objective/kl": [0, 3, 4, 5], "completions/mean_length": [100] * 4}
    log = [{"step": step} | {key: values[step] for key, values in (healthy | change).items()} for step in range(4)]
    assert [finding.title for finding in diagnose(RunRecord("run", log, {}, []))] == ([title] if title else [])
