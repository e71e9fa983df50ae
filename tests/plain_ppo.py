"""PPO as a plain loop over single rows with full logits: the oracle for the trainer. It imports nothing of ours."""

import copy

import torch
from tiny import EOS, solo_logps

ESTIMATORS = {"k1": lambda d: d, "k2": lambda d: d * d / 2, "k3": lambda d: (-d).exp() - 1 + d, "abs": abs}


def standardised(rows, keep_mean=False):
    every = torch.cat(rows)
    return [(row - every.mean()) / (every.var(correction=0) + 1e-8).sqrt() + keep_mean * every.mean() for row in rows]


def plain_ppo(policy, reference, head, rows, scores, args, optimizer_class, policy_batches, critic_batches):
    """Train on `rows` of (prompt, completion), in the given minibatches. Returns the critic and the logs."""
    backbone = copy.deepcopy(policy.base_model) if args.critic == "separate" else policy.base_model
    critic = torch.nn.ModuleList([head, backbone] if args.critic == "separate" else [head])

    def logps_of(model, row):
        return solo_logps(model, *rows[row], args.temperature)

    def values_of(row):
        prompt, completion = rows[row]
        values = head(backbone(torch.tensor([prompt + completion])).last_hidden_state[0, len(prompt) - 1 :])[:, 0]
        return values * (args.critic != "none")

    every_row = range(len(rows))
    with torch.no_grad():
        old, ref = ([logps_of(model, row)[0] for row in every_row] for model in (policy, reference))
        old_values = [values_of(row) for row in every_row]
    cut_off = [completion[-1] != EOS for _, completion in rows]
    scores = torch.tensor(scores) - (args.missing_eos_penalty or 0) * torch.tensor(cut_off)
    logs = {"objective/scores": [scores.mean().item()], "loss/policy": [], "loss/value": []}
    if args.reward_normalization != "none":
        scores = (scores - scores.mean()) / scores.std(correction=0)
    scores = scores.clamp(-(args.reward_clip or 1e9), args.reward_clip or 1e9)

    kl = ESTIMATORS[args.kl_estimator]
    logs["objective/kl"] = [sum(kl(old[row] - ref[row]).sum().item() for row in every_row) / len(rows)]
    rewards = [-args.beta * (args.kl_placement == "reward") * kl(old[row] - ref[row]) for row in every_row]
    for row in every_row:
        rewards[row][-1] += scores[row]
    rewards = standardised(rewards, keep_mean=True) if args.whiten_rewards else rewards

    advantages, decay = [], args.gamma * (1.0 if args.critic == "none" else args.lam)
    for row in every_row:
        following = old_values[row][1:].clone()
        following[-1] *= args.bootstrap_truncated and cut_off[row]
        deltas = rewards[row] + args.gamma * following - old_values[row][:-1]
        advantages.append(
            torch.stack([sum(decay**k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))])
        )
    returns = [advantages[row] + old_values[row][:-1] for row in every_row]
    advantages = standardised(advantages) if args.whiten_advantages else advantages

    optimizers = [optimizer_class(policy.parameters(), args.learning_rate)]
    optimizers.append(optimizer_class(critic.parameters(), args.value_learning_rate or args.learning_rate))
    for policy_rows, critic_rows in zip(policy_batches, critic_batches, strict=True):
        tokens = sum(map(len, old)) * len(policy_rows) / len(rows)
        policy_loss = kl_loss = value_loss = 0
        for row in policy_rows:
            logps, entropy = logps_of(policy, row)
            ratio = (logps - old[row]).exp()
            clipped = ratio.clamp(1 - args.epsilon, 1 + (args.epsilon_high or args.epsilon))
            surrogate = torch.min(ratio * advantages[row], clipped * advantages[row])
            policy_loss -= (surrogate + args.entropy_coef * entropy).sum() / tokens
            kl_loss += args.beta * (args.kl_placement == "loss") * (ratio * kl(logps - ref[row])).sum() / tokens
        for row in critic_rows:
            values, before = values_of(row)[:-1], old_values[row][:-1]
            clipped = before + (values - before).clamp(-args.cliprange_value, args.cliprange_value)
            value_loss += 0.5 * torch.max((values - returns[row]) ** 2, (clipped - returns[row]) ** 2).sum()
        (policy_loss + kl_loss + args.vf_coef * value_loss / tokens).backward()
        for module, optimizer in zip((policy, critic), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(module.parameters(), args.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
        logs["loss/policy"].append(policy_loss.item())
        logs["loss/value"].append(value_loss.item() / sum(len(old[row]) for row in critic_rows))
    return critic, logs
