from pathlib import Path

import pytest
import tiny
import torch
from tiny import COMPLETIONS, EOS, PROMPTS, logged, ppo, replay, rollouts, trained, weights
from torch.testing import assert_close

from trl_ext import PPOConfig, PPOTrainer

IDS = list(COMPLETIONS.values())
SCORES = tiny.token_sum(IDS)


def bare(**settings):
    """A trainer with neither a dataset nor a reward function."""
    defaults = {"output_dir": "out", "bf16": False, "max_completion_length": 6, "learning_rate": 1e-2}
    args = PPOConfig(**defaults | {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True} | settings)
    return PPOTrainer(tiny.model(), args=args, processing_class=tiny.tokenizer())


@pytest.mark.parametrize("critic", ["separate", "shared", "probe", "none"])
def test_steps_equal_train_on_the_same_rollouts(critic):
    settings = {"critic": critic, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
    settings |= {"lr_scheduler_type": "cosine", "max_steps": 6, "missing_eos_penalty": 0.5, "learning_rate": 0.1}
    closed, trainer = trained(ppo(trainer=replay(COMPLETIONS), **settings)), bare(**settings)
    metrics = [trainer.step(PROMPTS, IDS, SCORES) for _ in range(3)]
    assert_close(weights(trainer), weights(closed), atol=1e-5, rtol=0)
    assert [step["objective/kl"] for step in metrics] == pytest.approx(logged(closed, "objective/kl"), abs=1e-5)
    assert logged(trainer, "objective/kl") == [step["objective/kl"] for step in metrics]
    with pytest.raises(ValueError, match="has taken its 6 steps"):
        trainer.step(PROMPTS, IDS, SCORES)


def test_it_learns_with_batches_of_any_size():
    trainer, shares = bare(beta=0.0, gradient_accumulation_steps=2), []
    for step in range(20):
        prompts = (PROMPTS * 4)[: (32, 1, 19, 32)[step % 4]]
        completions = trainer.generate(prompts)
        shares.append(
            trainer.step(prompts, completions, [text.split().count("a") / 6 for text in completions])["reward"]
        )
    assert shares[0] < 0.2 and shares[-1] > 0.7
    assert logged(trainer, "learning_rate")[-1] == pytest.approx(1e-2)


def test_completions_may_be_generated_text_or_ids_and_rewards_may_be_dense():
    trainer = bare(reward_normalization="none", beta=0.0)
    seen, generated = rollouts(trainer), trainer.generate(PROMPTS[:1])[0]
    trainer.step(PROMPTS[:4], [generated, " a b", [9, 9], torch.tensor([7, 0])], [1, torch.tensor(2.0), [3, 4], None])
    rows = [ids[mask == 1].tolist() for ids, mask in zip(seen[0].completion_ids, seen[0].completion_mask, strict=True)]
    assert rows == [generated.token_ids, [7, 8, EOS], [9, 9], []]
    assert seen[0].rewards[1:, :3].tolist() == [[0, 0, 2], [3, 4, 0], [0, 0, 0]]


def test_a_loop_resumes_exactly():
    def loop(trainer, steps):
        for _ in range(steps):
            completions = trainer.generate(PROMPTS[:6])
            trainer.step(PROMPTS[:6], completions, [len(text) for text in completions])
        trainer.finish()
        return trainer

    settings = {"per_device_train_batch_size": 4, "critic_warmup_steps": 1, "kl_target": 0.1, "kl_horizon": 8}
    whole = loop(bare(**settings, save_strategy="steps", save_steps=7), 4)
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-16", "checkpoint-8"]
    resumed = loop(bare(**settings, resume_from_checkpoint="out/checkpoint-8"), 2)
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_grpo_takes_groups():
    trainer = ppo(kind="GRPO", num_generations=2, scale_rewards="none")
    seen = rollouts(trainer)
    trainer.step(["a", "a", "b", "b"], IDS[:4], [1, 3, 0, 1])
    assert seen[0].advantages.tolist() == [-1, 1, -0.5, 0.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"], [[7]], [1, 2]), "1 prompts, 1 completions and 2 rewards"),
        ((["a", " "], [[7], [7]], [1, 2]), "Row 1 of `prompts` has an empty prompt"),
        (("a", [[7]], [1]), "must be a list"),
        ((["a"], [[]], [1]), "Row 0 has a completion of 0 tokens"),
        ((["a"], [[7] * 64], [1]), "Row 0 has a completion of 64 tokens"),
        ((["a"], [[99]], [1]), "Row 0 has a token id outside"),
        ((["a", "b"], [[7], [7]], [1, float("nan")]), "nan for row 1"),
        ((["a"], [[7]], [[1, 2]]), "each of its 1 tokens"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, message):
    trainer = bare()
    before = weights(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.step(*arguments)
    assert_close(weights(trainer), before, atol=0, rtol=0)
    assert trainer.reward_stats.count == 0
    assert trainer.step(PROMPTS, IDS, SCORES)["policy/skipped_updates"] == 0
    with pytest.raises(ValueError, match="needs a `train_dataset`"):
        trainer.train()
