"""The figures of an evaluation."""

import pytest
import torch

from trl_ext.rl.evaluation import Evaluation
from trl_ext.rl.rollout import Sample


class Matches:
    name = "matches"

    def compute(self, predictions, references):
        return {"score": [float(x == y) for x, y in zip(predictions, references, strict=True)]}


def test_batches_weigh_by_their_rows_and_metrics_skip_filler_and_rows_without_a_reference():
    rows = [{"reference": text} for text in ("a", "x", None, "d", "x")]
    samples = [Sample([7], [8], [], prompt="p", completion=text) for text in "abcde"]
    evaluation = Evaluation([Matches()], [rows])
    evaluation.add(rows[:3], samples[:3], torch.tensor([0.0, 1, 2]), {"reward": 1.0})
    evaluation.add(rows[3:], samples[3:], torch.tensor([3.0, 4]), {"reward": 6.0})
    assert evaluation.finish(count=4) == {"matches": 2 / 3, "reward": 3.0}
    assert evaluation.samples == [{"prompt": "p", "completion": x, "score": at} for at, x in enumerate("abcd")]
    with pytest.raises(ValueError, match="column `reference`"):
        Evaluation([Matches()], [[{"prompt": "p"}]])
