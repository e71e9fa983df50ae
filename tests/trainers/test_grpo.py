from functools import partial
from itertools import count

import pytest
import tiny
import torch
import trl
from test_fast_path import tokens_fed
from tiny import COMPLETIONS, EOS, PROMPTS, logged, trained, weights
from torch.testing import assert_close

grpo = partial(tiny.ppo, kind="GRPO", num_generations=4, per_device_train_batch_size=8, optim="sgd", learning_rate=0.1)
GROUPS = list(COMPLETIONS.values())


def in_turn():
    """Trainer arguments that hand out the fixed completions one after another."""
    turns = count()

    def rollout_func(prompts, trainer):
        completions = [GROUPS[next(turns) % 8] for _ in prompts]
        return {
            "prompt_ids": trainer.processing_class(prompts).input_ids,
            "completion_ids": completions,
            "logprobs": None,
        }

    return {"rollout_func": rollout_func}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.1, "num_iterations": 2, "temperature": 0.7, "entropy_coef": 0.1},
        {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "generation_batch_size": 8,
            "num_iterations": 2,
        },
        {"loss_type": "grpo", "scale_rewards": "batch", "importance_sampling_level": "sequence", "num_iterations": 2},
        {"loss_type": "bnpo", "mask_truncated_completions": True},
        {"loss_type": "vespo", "num_iterations": 2},
    ],
)
@pytest.mark.parametrize("budget", [None, 12])
def test_with_our_options_off_it_is_trls_grpo(settings, budget, model_path):
    ours = trained(grpo(model_path, trainer=in_turn(), max_tokens_per_pass=budget, **settings))
    theirs = trained(grpo(model_path, trainer=in_turn(), library=trl, **settings))
    assert_close(weights(ours), weights(theirs), atol=2e-5, rtol=0)
    for key in ("loss", "reward", "entropy") if "gradient_accumulation_steps" not in settings else ("loss", "reward"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), abs=1e-5)


@pytest.mark.parametrize("micro_batch", [8, 2])
@pytest.mark.parametrize(
    "settings",
    [{}, {"scale_rewards": "batch"}, {"scale_rewards": "none", "reward_normalization": "running", "reward_clip": 1.0}],
)
def test_shaped_scores_equal_the_plain_calculation(settings, micro_batch):
    split = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 8 // micro_batch}
    options = {"missing_eos_penalty": 1.5, "shuffle_dataset": False, "max_steps": 1, "max_grad_norm": 0}
    trainer = trained(grpo(tiny.model("gpt2"), trainer=in_turn(), **options | split | settings))

    scores = torch.tensor(tiny.token_sum(GROUPS)) - 1.5 * torch.tensor([ids[-1] != EOS for ids in GROUPS])
    assert logged(trainer, "objective/scores") == pytest.approx([scores.mean().item()])
    if "reward_clip" in settings:
        scores = ((scores - scores.mean()) / (scores.var(correction=0) + 1e-5).sqrt()).clamp(-1, 1)
    groups = scores.view(2, 4)
    scales = {"group": groups.std(1, keepdim=True) + 1e-4, "batch": scores.std() + 1e-4, "none": 1}
    advantages = ((groups - groups.mean(1, keepdim=True)) / scales[trainer.args.scale_rewards]).flatten()
    policy, encode = tiny.model("gpt2"), tiny.tokenizer().encode
    logps = torch.stack([tiny.solo_logps(policy, encode(PROMPTS[row // 4]), GROUPS[row])[0].sum() for row in range(8)])
    (-(advantages * logps).sum() / sum(map(len, GROUPS))).backward()
    torch.optim.SGD(policy.parameters(), lr=0.1).step()
    assert_close(trainer.model.state_dict(), policy.state_dict(), atol=1e-5, rtol=0)


def test_a_groups_prompt_is_computed_once_in_each_pass_even_with_accumulation():
    data = tiny.dataset(["a b c d e f g h", "i j k l m n o p"])
    trainer = grpo(
        data=data, max_steps=1, max_completion_length=1, per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    with tokens_fed() as fed:
        trainer.train()
    assert len(fed) == 3 and fed[0] == 16 and max(fed[1:]) <= 8 + 4


def test_a_reference_far_above_the_policy_gives_finite_gradients():
    policy = tiny.model()
    policy.lm_head.weight.data *= 200
    trainer = trained(grpo(policy, trainer=in_turn() | {"ref_model": tiny.model()}, beta=0.1, max_steps=1))
    assert logged(trainer, "kl")[0] > 1e6 and torch.tensor(logged(trainer, "grad_norm")).isfinite().all()


def test_a_run_resumes_exactly_inside_a_rollout():
    settings = {"num_iterations": 2, "beta": 0.1, "max_steps": 6, "optim": "adamw_torch", "learning_rate": 0.01}
    whole = trained(grpo(save_strategy="steps", save_steps=3, **settings))
    assert_close(
        weights(trained(grpo(**settings), resume_from_checkpoint="out/checkpoint-3")), weights(whole), atol=0, rtol=0
    )


def test_normalisation_that_the_group_would_cancel_is_refused():
    with pytest.raises(ValueError, match="cancels `reward_normalization`"):
        grpo(reward_normalization="running")
