"""Which of flags, `--config`, a script's defaults and its tuned settings wins."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from ray import cloudpickle

from trl_ext import PPOConfig, cli
from trl_ext.cli import reviews


def parsed(flags, tuned, **defaults):
    found = []
    cli.parse_and_run(lambda _, args: found.append(args), cli.PPOFlags, PPOConfig, tuned, flags.split(), **defaults)
    return found[0]


def test_flags_win_over_the_file_and_that_over_defaults_and_tuned_settings():
    Path("run.yaml").write_text("seed: 3\nmax_steps: 3\n")
    tuned = {"seed": 1, "max_steps": 1, "save_steps": 1, "top_k": 1}
    args = parsed("--config run.yaml --seed 4", tuned, seed=2, max_steps=2, save_steps=2)
    assert (args.seed, args.max_steps, args.save_steps, args.top_k) == (4, 3, 2, 1)
    args = parsed("--dataset_name mine.csv", tuned, save_steps=2)
    assert (args.max_steps, args.save_steps) == (PPOConfig.max_steps, 2)


@pytest.mark.parametrize("flags", ["--critic separate", "--value_model_name_or_path other", "--tinker true"])
def test_the_shared_critics_tuned_settings_are_left_out_for_another(flags):
    assert parsed("", reviews.ppo_settings).critic == "shared"
    args = parsed(flags, reviews.ppo_settings)
    assert (args.critic, args.lam, args.max_steps) == (PPOConfig.critic, PPOConfig.lam, 36)


def test_help_shows_the_tuned_defaults(capsys):
    with pytest.raises(SystemExit):
        parsed("--help", {"max_steps": 1234})
    assert "1234" in capsys.readouterr().out


def test_a_ray_worker_gets_a_scripts_own_flags_and_the_files_environment(monkeypatch):
    @dataclass
    class MyFlags(cli.PPOFlags):
        colour: str = "red"

    def main(flags, args):
        Path("seen").write_text(f"{flags.colour} {os.environ['SHADE']} {args.resume_from_checkpoint}")

    def on_a_worker(train, output_dir, learners):
        del os.environ["SHADE"]
        cloudpickle.loads(cloudpickle.dumps(train))("checkpoint-2")

    monkeypatch.setenv("SHADE", "light")
    monkeypatch.setattr("trl_ext.remote.ray_learners.train_on_ray", on_a_worker)
    Path("run.yaml").write_text("env: {SHADE: dark}\ncolour: blue\n")
    cli.parse_and_run(main, MyFlags, PPOConfig, argv=["--config=run.yaml"], ray_learners=1)
    assert Path("seen").read_text() == "blue dark checkpoint-2"
