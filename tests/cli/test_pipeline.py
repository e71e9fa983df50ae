"""One stage's output as the next one's input, through the Python API and through the examples."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file
from tiny import logged, supervised, trained
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, set_seed

from trl_ext.cli import main

IDS = torch.tensor([[7, 8, 9]])
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("adapter", [False, True])
def test_sft_then_dpo_then_ppo(adapter, model_path):
    def logits(folder):
        return (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(folder)(IDS).logits

    own_tokenizer = {"processing_class": None}
    lora = {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")} if adapter else {}
    trained(supervised("SFT", model_path, trainer=own_tokenizer | lora, output_dir="sft")).save_model()

    dpo = supervised("DPO", "sft", trainer=own_tokenizer, output_dir="dpo", label_smoothing=0.1)
    assert_close(dpo.model(IDS).logits, logits("sft"))
    trained(dpo).save_model()
    assert logged(dpo, "rewards/margins")[0] == pytest.approx(0, abs=1e-6)

    ppo = tiny.ppo("dpo", trainer=own_tokenizer, output_dir="ppo")
    trained(ppo).save_model()
    assert_close(ppo.ref_model(IDS).logits, logits("dpo"))
    assert_close(ppo.model(IDS).logits, logits("ppo"))
    assert not torch.allclose(logits("sft"), logits("dpo")) and not torch.allclose(logits("dpo"), logits("ppo"))


def run_example(name, flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", ["ppo", "grpo", "sft", "distill", "dpo"])
def test_each_example_trains_on_its_embedded_data_as_the_command_does(name, model_path, monkeypatch, capsys):
    judge = tiny.model("bert", auto_class=AutoModelForSequenceClassification, id2label={0: "bad", 1: "good"})
    rewarded = f"--reward_model_name_or_path {tiny.save(judge, 'judge')} --reward_label good"
    extra = {"ppo": rewarded, "grpo": rewarded, "distill": f"--teacher_model_name_or_path {model_path}"}
    flags = f"--model_name_or_path {model_path} --max_steps 2 {extra.get(name, '')}"
    run_example(name, flags, monkeypatch)
    output = capsys.readouterr().out
    assert "before" in output and f"saved in outputs/{name}" in output
    main([name.replace("distill", "sft"), *flags.split(), "--output_dir", "command"])
    weights = load_file(f"outputs/{name}/model.safetensors")
    assert_close(weights, load_file("command/model.safetensors"), atol=0, rtol=0)
    assert not torch.equal(weights["lm_head.weight"], tiny.model().lm_head.weight)


def test_the_loop_from_parts_learns(model_path):
    def likes_a(completions, **kwargs):
        return [text.split().count("a") / 16 for text in completions]

    train = runpy.run_path(str(EXAMPLES / "ppo_from_parts.py"))["train"]
    train.__globals__["LEARNING_RATE"] = 3e-3
    set_seed(0)
    scores = train(model_path, tiny.PROMPTS, likes_a, rollouts=30)
    assert max(scores[:3]) < 0.1 and min(scores[-3:]) > 0.3


@pytest.mark.parametrize("gsm8k", [False, True])
def test_the_maths_example_runs_on_sums_and_on_a_file_like_gsm8k(gsm8k, model_path, monkeypatch):
    problems = [
        {"question": "a b", "answer": "c <<1+1=2>> d " * length + "\n#### 2", "id": length} for length in (1, 30)
    ]
    Path("problems.jsonl").write_text("\n".join(map(json.dumps, problems * 10)))
    flags = f"--model_name_or_path {model_path} --max_steps 2 --logging_steps 1 --max_completion_length 20"
    run_example("ppo_math", flags + " --gsm8k problems.jsonl" * gsm8k, monkeypatch)
    first = json.loads(Path("outputs/ppo_math/trainer_state.json").read_text())["log_history"][1]
    assert 0.3 < first["demo/ratio"] < 0.7 if gsm8k else first["demo/ratio"] == 0.75


def test_yaml_and_flags_switch_the_model_dataset_and_reward(model_path, monkeypatch, capsys):
    tiny.dataset([f"[bold] {prompt}" for prompt in tiny.PROMPTS], bonus=[3] * 8).to_json("prompts.jsonl")
    Path("rewards.py").write_text("def paid(bonus, **kwargs):\n    return bonus\n")
    Path("run.yaml").write_text(
        f"model_name_or_path: {model_path}\ndataset_name: prompts.jsonl\nreward_funcs: [rewards.py:paid]\n"
        "max_steps: 9\nmax_completion_length: 4\nper_device_train_batch_size: 2\ncritic: shared\nuse_peft: true\n"
    )
    run_example("ppo", "--config run.yaml --max_steps 2 --output_dir mine", monkeypatch)
    assert json.loads(Path("mine/eval_results.json").read_text())["eval_rewards/paid/mean"] == 3
    assert json.loads(Path("mine/trainer_state.json").read_text())["global_step"] == 2
    assert Path("mine/adapter_model.safetensors").exists() and "[bold]" in capsys.readouterr().out


def test_the_tinker_example_gets_as_far_as_asking_for_a_key(model_path, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY", raising=False)
    with pytest.raises(SystemExit, match="Set TINKER_API_KEY"):
        run_example("ppo_tinker", f"--model_name_or_path {model_path} --reward_funcs think_answer_format", monkeypatch)
