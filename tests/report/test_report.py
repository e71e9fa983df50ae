"""What the report says about a run."""

import json
from math import nan
from pathlib import Path

import pytest
from test_cli import Page
from tiny import ppo, trained

from trl_ext.cli import main

ALL_CLEAR, TOO_FEW = "nothing stands out", "too few points"


def said(folder="out"):
    main(["report", folder])
    return " ".join(Page("report.html").text.split())


def said_of(curves, score=None):
    """The report on a record of format 1 with these curves, and one completion with `score`."""
    entries = [dict(zip(curves, values, strict=True)) for values in zip(*curves.values(), strict=True)]
    lines = [{"format_version": 1, "settings": {}}, *(entry | {"step": at + 1} for at, entry in enumerate(entries))]
    sample = {"prompt": "a", "score": score, "is_demo": False, "tokens": ["b"], "chosen": [True]}
    rollouts = [] if score is None else [{"step": 0, "samples": [sample | {"advantages": [1.0], "values": None}]}]
    Path("out/_report").mkdir(parents=True, exist_ok=True)
    Path("out/_report/log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path("out/_report/samples.json").write_text(json.dumps(rollouts))
    return said()


@pytest.mark.parametrize(
    ("curves", "verdicts"),
    [
        ({"reward": [3, 2, 1]}, [TOO_FEW]),
        ({"reward": [0, None, nan, 1], "loss": [0] * 4}, [TOO_FEW]),
        ({"reward": [1], "completions/clipped_ratio": [0.9]}, [TOO_FEW, "are truncated"]),
        ({"train_loss": [1.0]}, [TOO_FEW]),
        ({"loss": [3, 2, 1]}, [TOO_FEW]),
        ({"loss": [3, 2, 1, 0]}, [ALL_CLEAR]),
        ({"loss": [0, 1, 2, 3]}, ["not falling"]),
        ({"reward": [0, 1, 2, 3], "loss": [0, 1, 2, 3]}, [ALL_CLEAR]),
        ({"reward": [3, 2, 1, 1], "demo/sampled_scores": [0, 0, 1, 1]}, [ALL_CLEAR]),
        ({"reward": [0, 1, 2, 3], "demo/sampled_scores": [1, 1, 0, 0]}, ["not rising"]),
        ({"reward": [3, 2, nan, 1, 0]}, ["not rising"]),
        ({"reward": [0, 1, 2, 3], "loss/value": [1, 1, nan, nan]}, ["overflowed"]),
    ],
)
def test_an_all_clear_needs_four_points_that_go_the_right_way(curves, verdicts):
    text = said_of(curves)
    every = [TOO_FEW, ALL_CLEAR, "are truncated", "not falling", "not rising", "overflowed"]
    assert [verdict for verdict in every if verdict in text] == verdicts


@pytest.mark.parametrize("scores", [{}, {"objective/scores": [nan] * 4}, {"objective/scores": [0, 0, 0, 0]}])
def test_token_rewards_count_in_the_findings_as_they_do_in_the_table(scores):
    assert ALL_CLEAR in said_of({"reward": [0, 1, 2, 3], "objective/token_rewards": [0, 1, 2, 3]} | scores)
    assert "changed by -3 " in said_of({"objective/token_rewards": [3, 2, 1, 0]} | scores)


@pytest.mark.parametrize(
    ("key", "score", "label"),
    [
        ("objective/token_rewards", nan, "token rewards only"),
        ("objective/token_rewards", 0.0, "score 0 before token rewards"),
        ("reward", nan, "no score"),
    ],
)
def test_a_completions_score_says_what_it_leaves_out(key, score, label):
    assert label in said_of({key: [1.0]}, score)


def test_a_run_that_learns_from_token_rewards_is_not_told_that_it_does_not():
    def likes_a(completion_ids, **kwargs):
        return [[float(token == 7) for token in ids] for ids in completion_ids]

    trained(ppo(reward=None, trainer={"token_reward_funcs": likes_a}, max_steps=40, per_device_train_batch_size=8))
    text = said()
    assert not any(verdict in text for verdict in ("not rising", "never varies", TOO_FEW))
