"""`critic="probe"` in whole runs."""

import pytest
import tiny
import torch
from tiny import COMPLETIONS, PROMPTS, logged, ppo, replay, rollouts, trained
from torch.testing import assert_close

from trl_ext import PPOConfig, ValueModel

BONUS = [4.0 * (row % 2) for row in range(8)]
STILL = {"critic": "probe", "learning_rate": 0.0, "per_device_train_batch_size": 8, "num_iterations": 1, "max_steps": 8}


def by_prompt(bonus, **kwargs):
    return bonus


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])
def test_it_learns_which_prompts_pay_and_is_saved_as_a_head(architecture):
    settings = STILL | {"reward_normalization": "none", "per_device_train_batch_size": 2, "generation_batch_size": 8}
    given = replay({prompt: [0] for prompt in PROMPTS})
    trainer = ppo(tiny.model(architecture), by_prompt, tiny.dataset(bonus=BONUS), given, **settings | {"max_steps": 40})
    trained(trainer).save_model()
    explained = logged(trainer, "value/explained_variance")
    assert explained[0] < 0 and explained[-1] > 0.99
    critic = ValueModel.from_pretrained("out")
    values = [critic(torch.tensor([tiny.tokenizer().encode(prompt)]))[0, -1].item() for prompt in PROMPTS]
    assert values == pytest.approx(BONUS, abs=0.1)


def test_tool_output_and_demonstrations_that_are_set_apart_teach_it_nothing():
    def with_tool(prompts, trainer):
        made = replay(COMPLETIONS)["rollout_func"](prompts, trainer)
        return made | {"env_mask": [[int(index != 1) for index in range(len(ids))] for ids in made["completion_ids"]]}

    def ones(completion_ids, **kwargs):
        return [[1.0] * len(ids) for ids in completion_ids]

    once = STILL | {"max_steps": 1}
    trainer = trained(ppo(trainer={"rollout_func": with_tool, "token_reward_funcs": ones}, **once))
    assert trainer.critic.probe.gram[-1, -1] == sum(len(ids) - (len(ids) > 1) for ids in COMPLETIONS.values())
    demonstrations = {"demo_ratio": 0.5, "demo_advantage": 1.0, "max_completion_length": 8}
    trainer = trained(ppo(data=tiny.dataset(completion=tiny.ANSWERS), **once | demonstrations))
    assert trainer.critic.probe.completions == 4


def test_evaluation_changes_nothing_and_the_best_checkpoint_brings_its_head():
    def falling(trainer_state, bonus, **kwargs):
        return [x - trainer_state.global_step for x in bonus]

    data = tiny.dataset(bonus=BONUS)
    best = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    best |= {"load_best_model_at_end": True, "num_generations_eval": 2}
    expected = rollouts(plain := ppo(reward=falling, data=data, output_dir="plain", **STILL))
    plain.train()
    seen = rollouts(evaluated := ppo(reward=falling, data=data, trainer={"eval_dataset": data}, **STILL | best))
    trained(evaluated).save_model()
    assert_close(seen[-2].advantages, expected[-1].advantages, atol=0, rtol=0)
    heads = (ValueModel.from_pretrained(folder).v_head.state_dict() for folder in ("out", "out/checkpoint-2"))
    assert_close(*heads, atol=0, rtol=0)


@pytest.mark.parametrize("setting", [{"value_learning_rate": 0.1}, {"critic_warmup_steps": 1}, {"vf_coef": 1.0}])
def test_settings_of_gradient_steps_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}.*takes no steps"):
        PPOConfig("out", critic="probe", **setting)
