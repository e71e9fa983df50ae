import pytest
import tiny
import torch
from tiny import ANSWERS, END_OF_TURN, EOS, PROMPTS, logged, ppo, rollouts, solo_logps, trained, weights
from torch.testing import assert_close

from trl_ext.rl.sources import choose_demonstrations

encode = tiny.tokenizer().encode
DATA = tiny.dataset(completion=ANSWERS)
WHOLE = {"data": DATA, "per_device_train_batch_size": 8, "max_completion_length": 8, "shuffle_dataset": False}


def completions(batch):
    return [ids[mask == 1].tolist() for ids, mask in zip(batch.completion_ids, batch.completion_mask, strict=True)]


def test_every_group_gets_one_before_any_gets_two():
    chosen = choose_demonstrations([True] * 8 + [False] * 4, 0.25, group_size=4, seed=0)
    assert sorted(sum(chosen[start : start + 4]) for start in (0, 4, 8)) == [0, 1, 2]


def test_the_ratio_decays_to_nothing_and_rows_without_one_are_sampled():
    data = tiny.dataset(completion=[*ANSWERS[:6], None, " "])
    trainer = ppo(**WHOLE | {"data": data}, demo_ratio=1.0, demo_ratio_decay=0.5, num_iterations=1, max_steps=6)
    seen = rollouts(trainer)
    trainer.train()
    assert logged(trainer, "demo/ratio") == [6 / 8, 4 / 8, 2 / 8, 1 / 8, 1 / 8, 0]
    assert completions(seen[0])[:6] == [[*encode(answer), EOS] for answer in ANSWERS[:6]]


def test_a_chats_demonstration_ends_with_its_turn():
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    for cells in (ANSWERS, [[{"role": "assistant", "content": answer}] for answer in ANSWERS]):
        data = tiny.dataset(chats, completion=cells)
        trainer = ppo(tiny.model(eos_token_id=END_OF_TURN), **WHOLE | {"data": data}, demo_ratio=1.0, max_steps=1)
        seen = rollouts(trainer)
        trainer.train()
        assert completions(seen[0]) == [[*encode(answer), END_OF_TURN] for answer in ANSWERS]


def test_by_default_they_are_scored_and_trained_like_samples():
    given = {prompt: [*encode(answer), EOS] for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)}
    replayed = trained(ppo(**WHOLE, trainer=tiny.replay(given)))
    assert_close(weights(trained(ppo(**WHOLE, demo_ratio=1.0))), weights(replayed))


@pytest.mark.parametrize(
    ("settings", "per_row"),
    [
        ({"demo_advantage": 0.0, "demo_loss_coef": 2.0}, False),
        ({"demo_advantage": 2.0, "critic": "shared"}, False),
        ({"demo_advantage": 2.0, "kind": "GRPO", "num_generations": 2, "per_device_train_batch_size": 16}, False),
        ({"demo_advantage": 2.0, "critic": "none", "importance_sampling_level": "sequence", "loss_type": "grpo"}, True),
    ],
)
def test_a_constant_advantage_or_the_likelihood_is_supervised_learning(settings, per_row):
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "max_tokens_per_pass": 10}
    trainer = trained(ppo(**WHOLE | plain | settings, demo_ratio=1.0))
    model = tiny.model()
    nll = [-solo_logps(model, encode(p), [*encode(a), EOS])[0] for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    (2 * (torch.stack([row.mean() for row in nll]) if per_row else torch.cat(nll)).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"critic": "shared"}, {"kind": "GRPO", "num_generations": 4}])
def test_with_a_constant_advantage_their_scores_reach_nothing(settings):
    demonstrated = [[*encode(answer), EOS] for answer in ANSWERS]

    def run(demo_score):
        def reward(completion_ids, **kwargs):
            return [demo_score if ids in demonstrated else sum(ids) / 50 for ids in completion_ids]

        return trained(ppo(reward=reward, **WHOLE, **settings, demo_ratio=0.25, demo_advantage=1.5))

    low, high, unscored = run(-100.0), run(100.0), run(None)
    for other in (high, unscored):
        assert_close(weights(low), weights(other), atol=0, rtol=0)
    assert low.reward_stats.count == (0 if "kind" in settings else 12)


def test_the_ratio_survives_a_resume():
    settings = WHOLE | {"demo_ratio": 1.0, "demo_ratio_decay": 0.5, "max_steps": 6}
    whole = trained(ppo(**settings, save_strategy="steps", save_steps=3))
    resumed = trained(ppo(**settings), resume_from_checkpoint="out/checkpoint-3")
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA, "Row 1 of the training dataset has a demonstration of 7 tokens"),
        (tiny.dataset(), "no row of the training dataset has a `completion`"),
        (tiny.dataset(completion=[3] * 8), "Row 0 .* must be text"),
    ],
)
def test_bad_demonstrations_are_named_before_training(data, message):
    with pytest.raises(ValueError, match=message):
        ppo(data=data, demo_ratio=0.5)
