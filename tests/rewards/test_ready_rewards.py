"""Per-token rewards, and the reward functions that come with the package."""

import datasets
import evaluate
import pytest
import tiny
import torch
from tiny import COMPLETIONS, PROMPTS, logged, ppo, replay, rollouts, trained

from trl_ext.rewards import MetricReward, StepReward, ThinkAnswerReward, think_answer_format
from trl_ext.rewards.shaping import credit_to_policy


class Overlap(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        return evaluate.MetricInfo("", "", features=datasets.Features(predictions=text, references=text))

    def _compute(self, predictions, references):
        shared = [len(set(a.split()) & set(b.split())) for a, b in zip(predictions, references, strict=True)]
        return {"shared": sum(shared) / len(shared), "rows": len(shared), "note": "words"}


def test_token_rewards_land_on_their_tokens_beside_the_score():
    def ids(completion_ids, **kwargs):
        return [None if len(row) == 1 else row for row in completion_ids]

    arguments = replay(COMPLETIONS) | {"token_reward_funcs": ids}
    plain = {"critic": "none", "beta": 0.0, "reward_normalization": "none", "shuffle_dataset": False}
    trainer = ppo(reward=lambda prompts, **_: [1] * len(prompts), trainer=arguments, reward_weights=[100.0], **plain)
    seen = rollouts(trainer)
    trainer.train()
    assert seen[0].advantages[[0, 2, 3], :3].tolist() == [[119, 110, 100], [100, 0, 0], [120, 100, 0]]
    assert logged(trainer, "objective/scores")[0] == 100
    assert logged(trainer, "objective/token_rewards")[0] == (19 + 81 + 20) / 4


def test_token_rewards_alone_teach():
    async def likes_a(completion_ids, **kwargs):
        return [[float(token == 7) for token in ids] for ids in completion_ids]

    trainer = ppo(reward=None, trainer={"token_reward_funcs": likes_a}, max_steps=60, per_device_train_batch_size=8)
    rewards = logged(trained(trainer), "objective/token_rewards")
    assert rewards[0] < 1 and rewards[-1] > 4


@pytest.mark.parametrize("bad", [[1.0], 1.0, [1, 2, float("inf")], "abc"])
def test_a_bad_token_reward_is_named(bad):
    arguments = replay(COMPLETIONS) | {"token_reward_funcs": lambda prompts, **_: [bad] * len(prompts)}
    with pytest.raises(ValueError, match=r"row 0 .* for each of its 3 tokens"):
        ppo(trainer=arguments, shuffle_dataset=False).train()


def test_a_reward_on_tool_output_goes_to_the_token_that_called_the_tool():
    mask = torch.tensor([[1, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0]]).bool()
    rewards = torch.tensor([[1.0, 2, 4, 8, 16, 0]] * 2)
    assert credit_to_policy(rewards, mask).tolist() == [[1, 14, 0, 0, 16, 0], [0] * 6]


def test_a_steps_reward_lands_on_the_token_that_ends_it():
    tokenizer, seen = tiny.tokenizer(), []

    def judge(steps, **kwargs):
        seen.extend(steps)
        return [[len(step) for step in steps[0]], None]

    ids = [tokenizer.encode(text) for text in ("a b x c x d e f <eos>", "a")]
    assert StepReward(judge, "x")(ids, tokenizer) == [[0, 0, 5, 0, 3, 0, 0, 0, 5], None]
    assert seen == [["a b x", "c x", "d e f"], ["a"]]


@pytest.mark.parametrize(
    ("completion", "reference", "reward"),
    [
        ("<think>so</think>\n<answer> 1/2 </answer>\n", "0.5", 1),
        ("<think>so</think><answer>1,000</answer>", "Add 999.\n#### 1000", 1),
        ("<think>so</think><answer>$7</answer>", 7, 1),
        ("<think>so</think><answer>paris</answer>", "Paris", 1),
        ("<think>so</think><answer>god</answer>", "dog", 0.1),
        ("<think>7</think><answer>8</answer>", "7", 0.1),
        ("<think>so</think><answer>6 or 7</answer>", "7", 0.1),
        ("<think>so</think><answer>3 4</answer>", "7", 0.1),
        ("<think>so</think><answer>6} \\boxed{7</answer>", "7", 0.1),
        ("<think>so</think><answer>3 + 4</answer>", "7", 0.1),
        ("<think>so</think><answer>1 + x</answer>", "x + 1", 1),
        ("<think></think><answer>7</answer>", "7", 0),
        ("<think>so</think><answer>6</answer><answer>7</answer>", "7", 0),
        ("Well, <think>so</think><answer>7</answer>", "7", 0),
        ("<think>so</think><answer>7</answer> done", "7", 0),
        ("<answer>7</answer>", "7", 0),
    ],
)
def test_the_answer_counts_only_inside_the_strict_format(completion, reference, reward):
    both = [completion, [{"role": "assistant", "content": completion}]]
    assert ThinkAnswerReward()(both, answer=[reference] * 2) == [reward] * 2
    assert think_answer_format(both) == [float(reward > 0)] * 2


def test_thinking_that_the_tokenizer_parsed_out_counts_and_a_row_without_an_answer_is_not_judged():
    chat = [{"role": "assistant", "reasoning_content": "so", "content": "<answer>7</answer>"}]
    assert ThinkAnswerReward()([chat, chat], answer=["7", ""]) == [1, None]


def test_a_metric_scores_each_completion_against_its_reference():
    assert MetricReward(Overlap(), "shared", "gold")(["a b c", "a", "b"], gold=["a c", "x", None]) == [2, 0, None]
    with pytest.raises(ValueError, match=r"gives \['shared', 'rows'\]"):
        MetricReward(Overlap())(["a"], reference=["a"])
    with pytest.raises(ValueError, match="column `reference`"):
        MetricReward(Overlap())(["a"])


def test_metrics_are_reported_in_evaluation_and_choose_the_best_checkpoint():
    data = tiny.dataset(reference=["a b c d e f g h"] * 7 + [None])
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 8}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "shared", "per_device_eval_batch_size": 3}
    trainer = trained(ppo(trainer={"eval_dataset": data, "eval_metrics": Overlap()}, **best))
    during, final = logged(trainer, "eval_shared"), trainer.evaluate()
    judged = [sample["completion"] for sample in trainer.eval_samples if sample["prompt"] != PROMPTS[7]]
    shared = [len(set(completion.split()) & set("abcdefgh")) for completion in judged]
    assert final["eval_rows"] == 7 and final["eval_shared"] == sum(shared) / 7 == max(during) > min(during)
    with pytest.raises(ValueError, match="column `reference`"):
        ppo(trainer={"eval_dataset": tiny.dataset(PROMPTS), "eval_metrics": Overlap()})
