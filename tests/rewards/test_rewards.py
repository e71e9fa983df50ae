import pytest
import tiny
import torch
from tiny import COMPLETIONS, PROMPTS, logged, ppo, replay, trained, weights
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from trl_ext.rewards import ModelReward

REVERSED_WORDS = tiny.WORDS[:7] + tiny.WORDS[:6:-1]


def classifier(architecture="bert", **changes):
    return tiny.model(architecture, auto_class=AutoModelForSequenceClassification, **changes).eval()


def marking_tokenizer(template):
    tokenizer = tiny.tokenizer(REVERSED_WORDS, template=None)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        template, special_tokens=[("<end>", 3), ("<eos>", 0)]
    )
    return tokenizer


def ids(text):
    return torch.tensor([[REVERSED_WORDS.index(word) for word in text.split()]])


def test_a_classifier_reads_text_with_its_own_tokenizer_special_tokens_and_length_limit():
    model = classifier(id2label={0: "bad", 1: "good"}, max_position_embeddings=5)
    reward = ModelReward(model, "good", marking_tokenizer("<end> $A"), batch_size=2)
    read = ["<end> a b", "<end> d e f g", "<end> c"]
    expected = [model(ids(text)).logits.softmax(1)[0, 1].item() for text in read]
    assert reward(["a", "a b c d", "c"], [" b", " e f g", ""]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("template", "read"), [(tiny.TEMPLATE, "user a <end> assistant b <end>"), (None, "<eos> a b <eos>")]
)
def test_a_chat_goes_through_the_reward_models_template_if_it_has_one(template, read):
    model, tokenizer = classifier(num_labels=1), marking_tokenizer("<eos> $A")
    tokenizer.chat_template = template
    scores = ModelReward(model, tokenizer=tokenizer)(
        [[{"role": "user", "content": "a"}]], [[{"role": "assistant", "content": "b"}]]
    )
    assert scores == pytest.approx([model(ids(read)).logits.item()])


def test_a_reward_model_given_by_path_scores_the_rollouts():
    model = classifier(num_labels=1)
    path = tiny.save(model, "judge", words=REVERSED_WORDS)
    options = replay({"a ": [8, 0], "b ": [9, 10]})
    trainer = trained(
        ppo(reward=path, data=tiny.dataset(["a ", "b "]), trainer=options, per_device_train_batch_size=2, max_steps=1)
    )
    expected = (model(ids("a b <eos>")).logits + model(ids("b c d <eos>")).logits).item() / 2
    assert logged(trainer, "rewards/judge/mean") == pytest.approx([expected], abs=1e-5)


def test_several_labels_need_a_name_and_a_language_model_is_no_reward_model(model_path):
    with pytest.raises(ValueError, match=r"\['bad', 'good'\]. Name the one"):
        ppo(reward=tiny.save(classifier(id2label={0: "bad", 1: "good"}), "judge"))
    with pytest.raises(ValueError, match="not a trained reward model"):
        ppo(reward=model_path)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([0, 0, float("nan"), 0], "nan for row 2"),
        ([0, float("-inf"), 0, 0], "-inf for row 1"),
        ([1e39, 0, 0, 0], "for row 0"),
        ([0, 0, 0, "1"], "'1' for row 3"),
        ([0, 0], "2 rewards for 4 completions"),
        (1.0, "not a list"),
    ],
)
def test_a_bad_reward_stops_training_before_anything_changes(returned, message, is_async):
    def broken(**kwargs):
        return returned

    async def broken_later(**kwargs):
        return returned

    trainer = ppo(reward=[tiny.token_sum, broken_later if is_async else broken])
    before = weights(trainer)
    with pytest.raises(ValueError, match=f"`broken.*{message}"):
        trainer.train()
    assert trainer.reward_stats.count == 0
    assert_close(weights(trainer), before, atol=0, rtol=0)


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_a_reward_of_none_is_the_same_as_leaving_the_row_out(critic):
    def partial(prompts, completion_ids, **kwargs):
        scores = zip(prompts, tiny.token_sum(completion_ids), strict=True)
        return [score if prompt in PROMPTS[:5] else None for prompt, score in scores]

    settings = {
        "critic": critic,
        "optim": "sgd",
        "learning_rate": 0.1,
        "missing_eos_penalty": 1.0,
        "trainer": replay(COMPLETIONS),
    }
    with_none = trained(ppo(reward=partial, per_device_train_batch_size=8, max_tokens_per_pass=8, **settings))
    without = trained(ppo(data=tiny.dataset(PROMPTS[:5]), per_device_train_batch_size=5, **settings))
    assert with_none.reward_stats.count == 10
    assert_close(weights(with_none), weights(without), atol=2e-5, rtol=0)
    for key in ("objective/scores", "objective/kl"):
        assert logged(with_none, key) == pytest.approx(logged(without, key), abs=1e-4)


def test_a_rollout_with_no_scored_row_moves_nothing():
    trainer = ppo(reward=lambda prompts, **_: [None] * len(prompts), weight_decay=0.1)
    before = weights(trainer)
    assert_close(weights(trained(trainer)), before, atol=0, rtol=0)
