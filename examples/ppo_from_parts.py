"""PPO in one loop, from trl-ext's parts and without a trainer. It teaches distilgpt2 to write positive reviews.

    python examples/ppo_from_parts.py

It is for reading and changing the algorithm. `PPOTrainer` adds checks, checkpoints, logs and several processes.
"""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trl_ext import RunningMeanStd, ValueModel
from trl_ext.advantages import gae, masked_mean, mean_of_sums
from trl_ext.cli import reviews
from trl_ext.fast.sampling import sample
from trl_ext.fast.scoring import add_fast_scoring
from trl_ext.losses import clipped_value_loss, kl_estimate
from trl_ext.models.copying import twin
from trl_ext.rewards import ModelReward
from trl_ext.rewards.shaping import token_rewards
from trl_ext.rl.rollout import Rollout, Sample
from trl_ext.rl.scorer import Scorer

ROWS, NEW_TOKENS, EPOCHS, TOKENS_PER_PASS = 16, 16, 2, 4096
LEARNING_RATE, BETA, LAM, CLIP = 3e-5, 0.1, 0.95, 0.2


def train(model: str, prompts: list[str], reward, rollouts: int) -> list[float]:
    """Returns the mean score of each rollout."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    policy = AutoModelForCausalLM.from_pretrained(model).eval()  # no dropout, or it would add noise to every ratio
    reference, critic = twin(policy).requires_grad_(False), ValueModel(twin(policy)).eval()
    add_fast_scoring(policy)
    add_fast_scoring(reference)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], LEARNING_RATE)
    scorer, statistics, history = Scorer(TOKENS_PER_PASS, packs=True), RunningMeanStd(), []
    settings = {"max_new_tokens": NEW_TOKENS, "eos_token_id": [tokenizer.eos_token_id]}

    def values_of(rollout: Rollout) -> torch.Tensor:
        """Of the state before each token of the completions."""
        return critic(*rollout.whole_rows())[:, -rollout.width - 1 : -1]

    for index in range(rollouts):
        # 1. Sample a completion for each prompt, and score it.
        texts = random.choices(prompts, k=ROWS)
        prompt_ids = tokenizer(texts).input_ids
        completion_ids = sample(policy, prompt_ids, settings, TOKENS_PER_PASS)
        completions = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        scores = torch.tensor(reward(prompts=texts, completions=completions))
        statistics.update(scores)
        rollout = Rollout.of([Sample(*ids, rewards=[]) for ids in zip(prompt_ids, completion_ids, strict=True)])

        # 2. Each token pays for its KL to the reference, and the last one earns the normalised score.
        old_logps = scorer.logps(policy, rollout)
        kl = kl_estimate(old_logps, scorer.logps(reference, rollout), "k1")
        rewards = token_rewards(statistics(scores), BETA * kl, rollout.mask)

        # 3. A token's advantage is how much better things went than the critic expected.
        old_values = values_of(rollout).detach()
        advantages, returns = gae(rewards, old_values, rollout.mask, lam=LAM)

        # 4. Move the policy towards the tokens that did well, but not far, and the critic towards the returns.
        for _ in range(EPOCHS):
            ratio = (scorer.score(policy, rollout).logps - old_logps).exp()
            policy_losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            value_losses, _ = clipped_value_loss(values_of(rollout), old_values, returns, CLIP)
            masked_mean(policy_losses + value_losses, rollout.mask).backward()
            optimizer.step()
            optimizer.zero_grad()

        history.append(float(scores.mean()))
        print(f"rollout {index + 1:>2}   score {history[-1]:.3f}   KL {mean_of_sums(kl, rollout.mask):.2f}")
    return history


if __name__ == "__main__":
    set_seed(0)
    sentiment = ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE")
    train("distilbert/distilgpt2", list(reviews.openings()["train"]["prompt"]), sentiment, rollouts=30)
