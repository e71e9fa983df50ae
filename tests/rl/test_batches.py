"""A rollout, the plan that cuts it up, and the micro-batches that come of it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import ROWS, plain, rollout, unpadded

from trl_ext.rl.minibatches import Minibatches
from trl_ext.rl.plan import BatchPlan
from trl_ext.rl.rollout import Rollout, Sample

small = st.integers(1, 6)


def test_masks_come_from_lengths_and_not_from_ids():
    batch = Rollout.of([Sample([0], [0, 5, 0], [], tool_mask=[1, 0, 1]), Sample([6, 0], [1], [], tool_mask=[1])])
    assert batch.prompt_ids.tolist() == [[0, 0], [6, 0]] and batch.prompt_mask.tolist() == [[0, 1], [1, 1]]
    assert batch.completion_mask.tolist() == [[1, 1, 1], [1, 0, 0]] and batch.mask.tolist() == [[1, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(("multiple", "widths"), [(1, (2, 3)), (4, (4, 4))])
def test_taken_rows_lose_only_padding(multiple, widths):
    part = replace(rollout(multiple), images=[["a"], None, None, ["d"]]).take([3, 0]).trimmed()
    assert unpadded(part) == [ROWS[3], ROWS[0]] and part.row.tolist() == [3, 0] and part.images == [["d"], ["a"]]
    assert (part.prompt_ids.size(1), part.width) == widths and part.rewards.shape == (2, widths[1])


def test_shuffling_keeps_rows_whole_and_those_with_one_prompt_together():
    batches = [rollout().shuffled(1) for _ in range(10)] + [rollout().shuffled(4) for _ in range(10)]
    orders = [batch.row.tolist() for batch in batches]
    assert list(map(unpadded, batches)) == [[ROWS[row] for row in order] for order in orders]
    assert all(sorted(order) == [0, 1, 2, 3] for order in orders)
    gaps = [abs(order.index(0) - order.index(2)) for order in orders]
    assert set(gaps[:10]) == {1} and set(gaps[10:]) == {1, 2, 3}


def test_a_rollout_comes_back_from_tensors_under_trls_names():
    batch = replace(rollout(2).take([2, 1]), old_logps=torch.rand(2, 6), tokens=6, judged_tokens=1, is_stale=True)
    tensors = {name: torch.as_tensor(x) for name, x in batch.to_dict().items()}
    assert tensors["num_items_in_batch"] == 6 and tensors["old_per_token_logps"] is batch.old_logps
    assert plain(Rollout.from_dict(tensors)) == plain(batch)


@given(small, small, small, small)
def test_a_plan_counts_as_a_run_would(micro_batches, accumulation, epochs, updates):
    plan = BatchPlan(micro_batches, accumulation, epochs)
    rollout_of = [index for index in range(40) for _ in range(epochs) for _ in range(micro_batches)]
    update_ends = range(accumulation, len(rollout_of), accumulation)
    assert plan.rollouts_for(updates) == len(set(rollout_of[: updates * accumulation]))
    assert plan.updates == sum(rollout_of[end - 1] == 0 for end in update_ends)
    assert plan.moves_within_rollout == any(rollout_of[end - 1] == rollout_of[end] for end in update_ends)


@given(st.integers(1, 40), small, small, small)
def test_any_number_of_rows_is_used_once_in_updates_of_equal_weight(rows, size, accumulation, ranks):
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    plan = BatchPlan.for_rows(SimpleNamespace(**sizes, num_iterations=1, world_size=ranks), rows)
    batch = Rollout.of([Sample([7], [8], [])] * rows)
    cut = [plan.micro_batch(batch, index).row.tolist() for index in range(plan.micro_batches)]
    assert all(cut) and [row for part in cut for row in part] == list(range(rows))
    assert len(cut) % plan.accumulation == 0 and max(map(len, cut)) <= max(size, 2)  # 2, or a part would be empty
    assert plan.per_update(rows * ranks) * plan.updates == pytest.approx(rows)


def holding(reshuffles=False):
    """Two epochs of two updates, with two rows each."""
    minibatches = Minibatches(BatchPlan(micro_batches=2, epochs=2), reshuffles)
    minibatches.hold(rollout())
    minibatches.rollouts = 1
    return minibatches


def use_up(minibatches):
    seen = []
    while not minibatches.is_empty:
        seen.append(plain(minibatches.current()))
        minibatches.advance()
    return seen


@pytest.mark.parametrize("reshuffles", [False, True])
def test_each_epoch_meets_every_row(reshuffles):
    a, b, c, d = (part["row"] for part in use_up(holding(reshuffles)))
    assert sorted(a + b) == sorted(c + d) == [0, 1, 2, 3] and (a + b != c + d) == reshuffles


def test_kept_log_probs_come_back_with_their_rows_in_the_next_epoch():
    for minibatches in [holding(reshuffles=True) for _ in range(5)]:
        for _ in range(2):
            part = minibatches.current()
            minibatches.keep_as_old(part, part.completion_ids.float())
            minibatches.advance()
        assert [part["old_logps"] == part["completion_ids"] for part in use_up(minibatches)] == [True, True]


def test_a_checkpoint_or_a_bookmark_goes_on_from_mid_rollout(tmp_path):
    first = holding()
    first.advance()
    first.save(tmp_path)
    state, go_back, rest = first.state(), first.bookmark(), use_up(first)
    second, without_file = Minibatches(first.plan, False), Minibatches(first.plan, False)
    second.load(tmp_path)
    second.restore(state)
    without_file.restore(state)
    go_back()
    assert use_up(second) == use_up(first) == rest and len(rest) == 3
    assert (second.rollouts, without_file.rollouts) == (1, 0)  # which must sample that rollout again
