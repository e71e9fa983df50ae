"""The trainers of the PPO and GRPO workloads: ours, today's TRL's, and TRL 1.12's PPO."""

import copy

import inputs
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

TEMPERATURE = 0.7


def lora(workload, task_type="CAUSAL_LM"):
    return LoraConfig(r=16, target_modules="all-linear", task_type=task_type) if workload.lora else None


def peer_batches(workload):
    rows = min(workload.peer_rows, workload.rows)
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": workload.rows // rows}


def grpo_family(workload, side, common, meter):
    """Our trainers and TRL's `GRPOTrainer`, which take the same arguments."""
    if side == "ours":
        import trl_ext as library

        common = common | {"per_device_train_batch_size": workload.rows}
    else:
        import trl as library

        common = peer_batches(workload) | common
    name = workload.method.upper()
    tokenizer = inputs.load_tokenizer(workload.model)
    prompts = inputs.prompts(workload, tokenizer)

    def reward(prompts, completion_ids, **kwargs):
        meter.count(sum(len(inputs.prompt_ids(tokenizer, prompt)) for prompt in prompts), sum(map(len, completion_ids)))
        return [inputs.free_reward(ids) for ids in completion_ids]

    args = getattr(library, f"{name}Config")(
        **common,
        **({"critic": workload.critic} if name == "PPO" else {}),
        max_steps=(workload.iterations + 1) * workload.epochs,
        num_iterations=workload.epochs,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        temperature=TEMPERATURE,
        beta=workload.beta,
        shuffle_dataset=False,
        per_device_eval_batch_size=workload.rows,
    )
    data = Dataset.from_dict({"prompt": prompts})
    trainer = getattr(library, f"{name}Trainer")(
        inputs.load_model(workload),
        reward,
        args,
        data,
        data,
        tokenizer,
        peft_config=lora(workload),
    )
    meter.steps_per_iteration = workload.epochs
    meter.watch(trainer, "_generate_single_turn", "sampling")
    if hasattr(trainer, "scorer"):
        meter.watch(trainer.scorer, "score", "scoring")
    else:
        meter.watch(trainer, "_get_per_token_logps_and_entropies", "scoring")
    if name == "PPO" and workload.critic == "separate":
        meter.watch(trainer.critic, "hidden", "scoring")
    return trainer


class ScalarHead(torch.nn.Module):
    """A backbone and a `score` layer, which is what TRL 1.12 asks of a critic."""

    base_model_prefix = "model"

    def __init__(self, policy):
        super().__init__()
        self.model = copy.deepcopy(policy.base_model)
        self.score = torch.nn.Linear(policy.config.hidden_size, 1, device=policy.device)
        torch.nn.init.zeros_(self.score.weight)
        torch.nn.init.zeros_(self.score.bias)


def old_ppo_trainer(policy, tokenizer, prompts, score, settings, peft_config=None, critic_peft_config=None):
    """TRL 1.12's `PPOTrainer`, with `score(prompt ids, completion ids)` in the place of a reward model."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    stand_in, get_reward = torch.nn.Identity(), ppo_trainer.get_reward

    def get_score(model, rows, pad_id, context_length):
        if model is not stand_in:
            return get_reward(model, rows, pad_id, context_length)
        parts = (rows[:, :context_length], rows[:, context_length:])
        scores = score(*([[token for token in row if token != pad_id] for row in part.tolist()] for part in parts))
        return None, torch.tensor(scores, dtype=torch.float32, device=rows.device), None

    ppo_trainer.get_reward = get_score
    critic = ScalarHead(policy)
    if critic_peft_config:
        get_peft_model(critic.model, critic_peft_config)
    data = Dataset.from_dict({"input_ids": [inputs.prompt_ids(tokenizer, prompt) for prompt in prompts]})
    args = PPOConfig(**settings, stop_token="eos", num_sample_generations=0)
    return PPOTrainer(args, tokenizer, policy, None, stand_in, data, critic, eval_dataset=data, peft_config=peft_config)


def old_ppo(workload, common, meter):
    from trl.experimental.ppo import ppo_trainer

    def score(prompts, completions):
        meter.count(sum(map(len, prompts)), sum(map(len, completions)))
        return [inputs.free_reward(ids) for ids in completions]

    tokenizer = inputs.load_tokenizer(workload.model)
    settings = peer_batches(workload) | common
    settings |= {
        "total_episodes": workload.rows * (workload.iterations + 1),
        "num_ppo_epochs": workload.epochs,
        "local_rollout_forward_batch_size": workload.rows,
        "response_length": workload.new_tokens,
        "temperature": TEMPERATURE,
        "kl_coef": workload.beta,
    }
    prompts = inputs.prompts(workload, tokenizer)
    trainer = old_ppo_trainer(
        inputs.load_model(workload), tokenizer, prompts, score, settings, lora(workload), lora(workload, None)
    )
    meter.watch(ppo_trainer, "batch_generation", "sampling")
    meter.watch(ppo_trainer, "forward", "scoring")
    meter.watch(ppo_trainer, "get_reward", "scoring")
    return trainer
