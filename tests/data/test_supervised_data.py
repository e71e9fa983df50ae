"""SFT's and DPO's long rows, evaluation figures and configs."""

import socket
import sys

import eval_figures
import isolation
import pytest
import tiny
import torch
import trl
from tiny import ANSWERS, EOS, PROMPTS, supervised, trained, weights
from torch.nn.functional import logsigmoid
from torch.testing import assert_close
from transformers import TrainingArguments

import trl_ext

KINDS = pytest.mark.parametrize("kind", ["SFT", "DPO"])


def rows(kind, prompts, answers):
    columns = {"completion": answers} if kind == "SFT" else {"chosen": answers, "rejected": [" y"] * len(answers)}
    return tiny.dataset(prompts, **columns)


def length(row):
    return len(row["input_ids"]) if "input_ids" in row else len(row["prompt_ids"] + row["chosen_ids"])


@pytest.mark.parametrize(("kind", "settings"), [("SFT", {}), ("SFT", {"packing": True}), ("DPO", {})])
def test_a_row_that_the_model_can_hold_is_kept_whole(kind, settings):
    data = rows(kind, ["a " * 1100], [" b c"])
    trainer = supervised(kind, tiny.model(max_position_embeddings=2048), data, **settings)
    assert [length(row) for row in trainer.train_dataset] == [1103]


@KINDS
@pytest.mark.parametrize("streamed", [False, True])
def test_each_row_beyond_the_models_positions_is_accounted_for(kind, streamed, caplog):
    data = rows(kind, ["a", "a " * 70, "a " * 60], [" b", " b", " b" * 9])
    trainer = trained(supervised(kind, tiny.model("gpt2"), data.to_iterable_dataset() if streamed else data))
    assert [length(row) for row in trainer.train_dataset] == [3, 64]
    account = trainer.long_rows["train"]
    assert (account.left_out, account.cut) == (["Row 1 of the train dataset"], ["Row 2 of the train dataset"])
    assert caplog.text.count("Row 1 of the train") == caplog.text.count("Row 2 of the train") == 1


@KINDS
def test_rows_that_cannot_be_trained_on_are_refused(kind):
    with pytest.raises(ValueError, match="1 of the 1 train rows have more than 4 tokens"):
        supervised(kind, data=rows(kind, ["a b c d"], [" e"]), max_length=4)
    with pytest.raises(ValueError, match="Row 1 of the train dataset has a cell of 9,000,000 characters"):
        supervised(kind, data=rows(kind, ["a", "a"], [" b", " b" * 4_500_000]))


@KINDS
def test_plain_training_arguments_and_trls_config_are_taken(kind):
    expected = trained(supervised(kind))
    for config in (TrainingArguments, getattr(trl, f"{kind}Config")):
        trainer = getattr(trl_ext, f"{kind}Trainer")(
            tiny.model(),
            args=config(**tiny.SUPERVISED, hub_token="secret"),
            train_dataset=expected.train_dataset,
            processing_class=tiny.tokenizer(),
        )
        assert_close(weights(trained(trainer)), weights(expected))
        assert trainer.args.hub_token == "secret"
    with pytest.raises(TypeError, match="must be a `trl_ext"):
        type(expected)(tiny.model(), args=trl.RewardConfig(**tiny.SUPERVISED, center_rewards_coefficient=1.0))


@torch.no_grad()
def per_token(model, answers):
    """Each answer's log-probs and entropies, from a plain forward pass on its row alone."""
    encode = tiny.tokenizer().encode
    pairs = zip(PROMPTS[:7], answers[:7], strict=True)
    return zip(*(tiny.solo_logps(model, encode(p), [*encode(a), EOS]) for p, a in pairs), strict=True)


def test_sfts_figures_are_means_over_tokens():
    logps, entropies = map(torch.cat, per_token(tiny.model(), ANSWERS))
    found = eval_figures.evaluate("sft", 3)
    assert (found["eval_loss"], found["eval_entropy"]) == pytest.approx(
        (-logps.mean().item(), entropies.mean().item()), abs=1e-5
    )


def test_dpos_figures_are_means_over_pairs():
    chosen, rejected, ref_chosen, ref_rejected = (
        torch.stack([logps.sum() for logps in next(per_token(tiny.model(seed=seed), answers))])
        for seed in (0, 1)
        for answers in (ANSWERS, ANSWERS[::-1])
    )
    margins = 0.1 * (chosen - ref_chosen - rejected + ref_rejected)
    expected = {
        "eval_loss": -logsigmoid(margins).mean(),
        "eval_rewards/accuracies": (margins > 0).sum() / 7,
        "eval_rewards/margins": margins.mean(),
        "eval_logps/rejected": rejected.mean(),
    }
    found = eval_figures.evaluate("dpo", 6)
    assert {name: found[name] for name in expected} == pytest.approx(
        {name: x.item() for name, x in expected.items()}, abs=1e-5
    )


@pytest.mark.skipif(torch.accelerator.is_available() or sys.platform != "linux", reason="runs CPU ranks on Linux")
def test_no_figure_depends_on_the_batch_size_or_on_the_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master_addr", "127.0.0.1", "--master_port", free.getsockname()[1]]
    isolation.run(sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, *meeting, eval_figures.__file__)
    for name, on_two_ranks in torch.load("figures.pt").items():
        expected = eval_figures.evaluate(name, 7)
        for found in [eval_figures.evaluate(name, 3), *on_two_ranks]:
            assert found == pytest.approx(expected, abs=1e-5), name
