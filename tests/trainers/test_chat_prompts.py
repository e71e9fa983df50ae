"""What PPO and GRPO make of a chat: prefills, each row's tools, and the table of completions."""

import commands
import pytest
import tiny
from tiny import ppo, trained

USER = {"role": "user", "content": "a"}


def sampled(prompts, columns=None, **settings):
    """The prompts as the model was given them, and the completions as the reward function was."""
    tokenizer, lm, fed, given = tiny.tokenizer(commands.WORDS, template=commands.TEMPLATE), tiny.model(), [], []

    def reward(completion_ids, **kwargs):
        given.extend(map(tokenizer.decode, completion_ids))
        return [0.0] * len(completion_ids)

    lm.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].flatten().tolist()))
    data, arguments = tiny.dataset(prompts, **columns or {}), {"processing_class": tokenizer}
    trained(ppo(lm, reward, data, arguments, per_device_train_batch_size=len(prompts), max_steps=1, **settings))
    return tokenizer.decode(fed[0]), given


@pytest.mark.parametrize(
    ("last", "expected"),
    [("assistant", "user a <end> assistant b"), ("tool", "user a <end> tool b <end> assistant")],
)
def test_the_last_turn_means_what_it_does_in_transformers(last, expected):
    assert sampled([[USER, {"role": last, "content": "b"}]])[0] == expected


def test_a_demonstration_goes_on_from_a_prefill():
    prompt = [USER, {"role": "assistant", "content": "b"}]
    assert sampled([prompt], {"completion": [" c"]}, demo_ratio=1.0)[1] == ["c <end>"]


def test_each_row_is_given_its_own_tools():
    tools = [f'[{{"type": "function", "function": {{"name": "{name}"}}}}]' for name in "fg"]
    fed, _ = sampled([[USER]] * 2, {"tools": tools})
    assert "f user a" in fed and "g user a" in fed  # what the rows have in common is fed once


def test_the_table_of_completions_spells_out_escape_codes(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    trained(ppo(data=tiny.dataset(["a \x1b]0;title"] * 4), log_completions=True, max_steps=1))
    shown = capsys.readouterr().out
    assert r"\x1b]0;title" in shown and "\x1b]" not in shown
