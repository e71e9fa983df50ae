"""A setting takes effect or is refused."""

import json
from pathlib import Path

import pytest
import tiny
from test_open_loop import IDS, SCORES, bare
from tiny import PROMPTS, logged, ppo, supervised, trained


@pytest.mark.parametrize("settings", [{"max_steps": 0}, {"max_steps": -1, "num_train_epochs": 0}])
def test_a_run_of_no_steps_is_refused(settings):
    for trainer in (ppo(**settings), supervised("SFT", **settings)):
        with pytest.raises(ValueError, match="nothing to train"):
            trainer.train()


def test_max_approx_kl_needs_a_second_update():
    with pytest.raises(ValueError, match=r"`max_approx_kl` .* only one for each rollout"):
        ppo(max_approx_kl=0.1, num_iterations=1).train()
    with pytest.raises(ValueError, match="`max_approx_kl`"):
        bare(max_approx_kl=0.1, num_iterations=1).step(PROMPTS, IDS, SCORES)


def test_a_warm_up_that_outlasts_the_run_is_refused():
    with pytest.raises(ValueError, match="takes 6 updates of the run's 4"):
        ppo(critic_warmup_steps=3).train()
    with pytest.raises(ValueError, match="takes 6 updates of the run's 4"):
        bare(critic_warmup_steps=3, max_steps=4).step(PROMPTS, IDS, SCORES)
    with pytest.warns(UserWarning, match="the policy never trains"):
        ppo(critic_warmup_steps=2).train()


def test_the_open_loops_schedule_runs_from_the_end_of_the_warm_up_to_the_last_step():
    settings = {"critic_warmup_steps": 1, "max_steps": 8, "per_device_train_batch_size": 4, "num_iterations": 1}
    trainer = bare(**settings, save_strategy="steps", save_steps=4)
    for _ in range(4):
        trainer.step(PROMPTS, IDS, SCORES)
    # Each call logs the rate of the second of its two updates, and the policy makes six.
    assert logged(trainer, "learning_rate")[1:] == pytest.approx([1e-2 * left / 6 for left in (5, 3, 1)])
    resumed = bare(**settings, resume_from_checkpoint="out/checkpoint-4")
    resumed.step(PROMPTS, IDS, SCORES)
    assert logged(resumed, "learning_rate")[-1] == pytest.approx(1e-2 / 2)


@pytest.mark.parametrize("warm_up", [0, 1])
def test_both_rates_fall_on_a_plateau(warm_up):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "reward", "max_steps": 8}
    trainer = ppo(
        reward=lambda prompts, **_: [1] * len(prompts),
        trainer={"eval_dataset": tiny.dataset()},
        **plateau | evaluation | {"critic_warmup_steps": warm_up},
    )
    trainer.train()
    assert logged(trainer, "learning_rate")[-1] == 1e-2 / 2 ** (2 - warm_up)
    assert logged(trainer, "value/learning_rate")[-1] == 1e-2 / 4


@pytest.mark.parametrize("architecture", ["llama", "opt"])  # on and off the fast path
@pytest.mark.parametrize("masks", [False, True])
def test_a_stop_string_ends_a_completion_unpenalised(architecture, masks):
    def reward(completions, completion_ids, **kwargs):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    seen, stops = [], ["b", "d e", "o", "p", "q"]  # prompts hold them too
    settings = {"mask_truncated_completions": True} if masks else {"missing_eos_penalty": 1.0}
    settings |= {"generation_kwargs": {"stop_strings": stops, "suppress_tokens": list(range(1, 7))}, "max_steps": 1}
    data, tokens = tiny.dataset(PROMPTS * 8), []
    arguments = {"advantage_func": lambda rewards, values, mask: tokens.append(mask.sum(dim=1).tolist()) or rewards}
    trainer = trained(
        ppo(tiny.model(architecture), reward, data, arguments, per_device_train_batch_size=64, **settings)
    )
    stopped = [text.endswith(tuple(stops)) for text, _ in seen]
    cut_off = [not ended and ids[-1] != tiny.EOS for ended, (_, ids) in zip(stopped, seen, strict=True)]
    assert any(stopped) and any(cut_off) and not any(stop in text[:-1] for text, _ in seen for stop in stops)
    assert tokens[0] == [0 if masks and cut else len(ids) for cut, (_, ids) in zip(cut_off, seen, strict=True)]
    assert all(len(ids) == 6 for cut, (_, ids) in zip(cut_off, seen, strict=True) if cut)
    assert logged(trainer, "completions/clipped_ratio") == [sum(cut_off) / 64]
    assert logged(trainer, "objective/scores") == [0 if masks else -sum(cut_off) / 64]


def test_the_models_stop_tokens_are_saved_as_they_were():
    model = tiny.model(eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    trained(ppo(model, generation_kwargs={"eos_token_id": 9})).save_model()
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("out", name).read_text())["eos_token_id"] == [tiny.EOS, tiny.END_OF_TURN]
