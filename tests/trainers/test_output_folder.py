"""A run never overwrites or mixes with files that it did not write."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig
from test_faults import STORED, At
from tiny import ppo, supervised, trained
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from trl_ext import ValueModel

IDS = torch.tensor([[7, 8, 9, 10]])
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
TRAINERS = {
    "PPO": lambda *model, **settings: ppo(*model, log_completions=True, **settings),
    "GRPO": lambda *model, **settings: ppo(*model, kind="GRPO", num_generations=2, **settings),
    "SFT": lambda *model, **settings: supervised("SFT", *model, **settings),
    "DPO": lambda *model, **settings: supervised("DPO", *model, **settings),
}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def finished(trainer, **kwargs):
    trained(trainer, **kwargs).save_model()
    trainer.save_state()
    return trainer


def assert_holds(folder, trainer):
    assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, trainer.model(IDS).logits)


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_second_run_moves_the_first_aside_and_leaves_the_users_files(kind, model_path, capsys):
    mine = {"README.md": b"my notes", ".env": b"KEY=1", "completions/mine.txt": b"mine", "data.csv": b"prompt"}
    for name, text in mine.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(text)
    finished(TRAINERS[kind](model_path, trainer=lora(), max_steps=3, **EVERY_STEP))
    first = contents("out")
    assert "have moved" not in capsys.readouterr().out

    second = finished(TRAINERS[kind](model_path, max_steps=2, **EVERY_STEP))
    assert capsys.readouterr().out.count("out.1") == 1
    assert contents("out.1") | mine == first and not contents("out.1").keys() & mine.keys()
    assert mine.items() <= contents("out").items()
    assert not list(Path("out").rglob("adapter*")) and not Path("out/checkpoint-3").exists()
    assert_holds("out", second)
    finished(TRAINERS[kind](model_path, max_steps=1))
    assert_holds("out.2", second)


def test_a_run_that_fails_before_its_first_step_moves_nothing():
    finished(ppo())
    before = contents("out")
    with pytest.raises(ZeroDivisionError):
        ppo(reward=lambda **_: 1 / 0).train()
    assert contents("out") == before and not Path("out.1").exists()


def test_a_folder_of_release_0_3_0_counts_as_an_earlier_run():
    shutil.copytree(STORED / "0.3.0/checkpoint-1", "out/checkpoint-1")
    tiny.save(tiny.model(seed=3), "out")
    before = contents("out")
    finished(ppo())
    assert contents("out.1") == before


def test_a_model_that_no_run_wrote_is_not_overwritten(model_path):
    before = contents(model_path)
    with pytest.raises(ValueError, match=r"config\.json, which no trl-ext run wrote"):
        ppo(model_path, output_dir=model_path).train()
    assert contents(model_path) == before
    trained(ppo(model_path)).save_model(model_path)
    assert contents(f"{model_path}.1") == before


def test_a_run_may_start_from_the_last_ones_model_but_not_hang_an_adapter_on_it():
    first = finished(ppo(**EVERY_STEP))
    for base in ("out", "out/checkpoint-2"):
        with pytest.raises(ValueError, match="needs its base model to stay"):
            ppo(base, trainer=lora()).train()
    second = finished(ppo("out"))
    assert_holds("out.1", first)
    assert_holds("out", second)


def test_two_trainers_keep_their_saves_apart_and_one_replaces_its_own():
    first, second = finished(ppo()), finished(ppo(critic="none", seed=1))
    first.save_model()
    first.save_model()
    assert_holds("out", first)
    assert_holds("out.2", second)
    assert not Path("out.3").exists()


def test_a_second_run_is_refused_while_one_is_training():
    def another():
        with pytest.raises(ValueError, match="Another run is training in out"):
            ppo().train()

    assert trained(ppo(trainer={"callbacks": [At(another, 1)]})).state.global_step == 4


def test_resuming_from_an_earlier_step_keeps_the_later_work_apart():
    first = finished(ppo(max_steps=5, **EVERY_STEP))
    second = finished(ppo(max_steps=3, learning_rate=0.1, **EVERY_STEP), resume_from_checkpoint="out/checkpoint-2")
    assert sorted(path.name[-1] for path in Path("out.1").glob("checkpoint-*")) == ["3", "4", "5"]
    assert_holds("out.1", first)
    last = finished(ppo(max_steps=3), resume_from_checkpoint="last")
    assert_close(tiny.weights(last), tiny.weights(second), atol=0, rtol=0)
    assert not Path("out.2").exists()


def test_an_edited_card_is_kept():
    trainer = finished(ppo(**EVERY_STEP))
    Path("out/README.md").write_text(edited := Path("out/README.md").read_text() + "My own words.")
    trainer.create_model_card()
    assert Path("out/README.md").read_text() == edited


def test_files_stay_on_the_volume_if_its_parent_cannot_take_them(monkeypatch):
    first, rename = finished(ppo()), Path.rename

    def within_out(path, target):
        if not Path(target).resolve().is_relative_to(Path("out").resolve()):
            raise OSError(18, "Invalid cross-device link")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", within_out)
    finished(ppo(seed=1))
    assert_holds("out/_earlier.1", first)
    assert not Path("out.1").exists()


def test_too_little_disk_is_reported_before_training(monkeypatch):
    size = sum(len(data) for name, data in contents(finished(ppo()).args.output_dir).items() if "safetensors" in name)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=int(0.8 * size)))
    with pytest.raises(OSError, match="MB free"):
        ppo(reward=lambda **_: 1 / 0).train()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))
    assert trained(ppo()).state.global_step == 4


def test_a_save_that_is_killed_at_any_point_leaves_a_whole_model_and_no_mixture(monkeypatch):
    def models(folder):
        names = ("model.safetensors", "critic/value_head.safetensors", "critic/backbone/model.safetensors")
        return Path(folder, "config.json").exists() and [Path(folder, name).read_bytes() for name in names]

    trainer = finished(ppo(max_steps=2))
    old = models("out")
    trainer.args.max_steps = 4
    trainer.step(tiny.PROMPTS[:4], [[7], [8], [9], [10]], [0, 1, 2, 3])
    moments = []

    def watch(function):
        def watched(*args, **kwargs):
            moments.append((models("out"), models("out/_saved")))
            return function(*args, **kwargs)

        return watched

    for name in ("rename", "replace", "link", "unlink"):
        monkeypatch.setattr(os, name, watch(getattr(os, name)))
    trainer.save_model()
    new = models("out")
    assert new != old and len(moments) > 10
    assert all(here in (old, new) or (not here and aside == new) for here, aside in moments)


def test_a_save_that_was_cut_short_is_finished_by_the_next_run(monkeypatch):
    first = trained(ppo())
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "link", lambda *_: exit())
        first.save_model()
    finished(ppo(seed=1))
    assert_holds("out.1", first)
    assert_close(ValueModel.from_pretrained("out.1")(IDS), first.critic.model(IDS))


@pytest.mark.parametrize("trouble", ["full disk", "SIGTERM"])
def test_trouble_while_the_model_is_written_loses_nothing(trouble):
    trainer = finished(ppo())
    before, save = contents("out"), trainer.processing_class.save_pretrained
    torch.nn.init.normal_(trainer.model.lm_head.weight)

    def troubled(*args, **kwargs):
        if trouble == "full disk":
            raise OSError(28, "No space left on device")
        os.kill(os.getpid(), signal.SIGTERM)
        save(*args, **kwargs)

    vars(trainer)["processing_class"] = SimpleNamespace(save_pretrained=troubled)
    with pytest.raises(OSError if trouble == "full disk" else SystemExit):
        trainer.save_model()
    if trouble == "full disk":
        assert contents("out") == before
    else:
        assert_holds("out", trainer)


def test_a_record_from_a_later_release_is_refused():
    finished(ppo())
    record = Path("out/_run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        ppo().train()
