"""Tiny models, a tokenizer and trainers, built in memory."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import trl_ext

EOS, PAD, UNKNOWN, END_OF_TURN = range(4)
WORDS = ["<eos>", "<pad>", "<unk>", "<end>", "user", "assistant", "tool", *"abcdefghijklmnopqrstuvwxy"]
VOCABULARY = len(WORDS)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <end> "
    "{% endgeneration %}{% else %}{{ m.content }} <end> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
PROMPTS = ["a b", "c d e f g", "h", "a b c", "i j k l", "m n", "c d e o p q r", "s t u"]
WINDOW = {"sliding_window": 4}
MIXED_WINDOWS = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXTRAS = {
    "cohere": {"logit_scale": 0.5},
    "gemma2": {
        **MIXED_WINDOWS,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": MIXED_WINDOWS,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2},
    "mistral": WINDOW,
    "mixtral": {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": WINDOW,
    "qwen2": {**MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3": {**MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.2},
    "mamba": {"state_size": 4},
}


def tokenizer(words=WORDS, pad="<pad>", template=TEMPLATE):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<eos>",
        pad_token=pad,
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template=template,
        padding_side="left",
    )


def config(architecture="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "initializer_range": 0.2,
        "eos_token_id": EOS,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    if architecture not in ("gpt2", "gpt_neox", "opt", "mamba", "falcon", "bert"):
        settings |= {"num_key_value_heads": 2, "head_dim": 4}
    if architecture not in ("gpt2", "opt", "mamba", "falcon"):
        settings["intermediate_size"] = 32
    return AutoConfig.for_model(architecture, **settings | EXTRAS.get(architecture, {}) | changes)


def model(architecture="llama", seed=0, auto_class=AutoModelForCausalLM, **changes):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return auto_class.from_config(config(architecture, **changes))


def save(model, folder, **tokenizer_options):
    model.save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    return str(folder)


def dataset(prompts=PROMPTS, **columns):
    return Dataset.from_dict({"prompt": prompts, **columns})


def token_sum(completion_ids, **kwargs):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def ppo(policy=None, reward=token_sum, data=None, trainer=None, kind="PPO", library=trl_ext, **settings):
    """A trainer that takes 4 steps on 2 rollouts of 4 completions. `trainer` holds more of its arguments."""
    defaults = {
        "output_dir": "out",
        "bf16": False,
        "use_cpu": True,
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return getattr(library, f"{kind}Trainer")(
        model() if policy is None else policy,
        reward,
        getattr(library, f"{kind}Config")(**defaults | settings),
        dataset() if data is None else data,
        **{"processing_class": tokenizer()} | (trainer or {}),
    )


def replay(completions):
    """Trainer arguments that give each prompt the completion (token ids) that `completions` maps it to."""

    def rollout_func(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts).input_ids
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [completions[prompt] for prompt in prompts],
            "logprobs": None,
        }

    return {"rollout_func": rollout_func}


# Of uneven lengths, some ended by EOS and some cut off.
COMPLETIONS = dict(
    zip(
        PROMPTS,
        [
            [9, 10, 0],
            [11, 12, 13, 14, 15, 16],
            [0],
            [20, 0],
            [21, 22, 23, 24, 25, 0],
            [8, 8, 8, 8, 8, 8],
            [7, 30, 31, 0],
            [17, 0],
        ],
        strict=True,
    )
)


def trained(trainer, **kwargs):
    trainer.train(**kwargs)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(trainer):
    """Copies of all the weights of the policy and the critic."""
    critic = getattr(getattr(trainer, "critic", None), "module", None)
    named = [*trainer.model.named_parameters("policy"), *(critic.named_parameters("critic") if critic else ())]
    return {name: weight.detach().clone() for name, weight in named}


def rollouts(trainer):
    """A list that receives each rollout that `trainer` makes."""
    seen, make = [], trainer.make_rollout
    trainer.make_rollout = lambda *args: seen.append(make(*args)) or seen[-1]
    return seen


def solo_logps(lm, prompt, completion, temperature=1.0):
    """A completion's log-probs and entropies from the model's own forward pass on that row alone."""
    logits = lm(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / temperature
    distribution = torch.distributions.Categorical(logits=logits.float())
    return distribution.log_prob(torch.tensor(completion)), distribution.entropy()


SUPERVISED = {
    "output_dir": "out",
    "bf16": False,
    "use_cpu": True,
    "max_steps": 2,
    "per_device_train_batch_size": 8,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
ANSWERS = [" c d", " e f g h i j", " k", " n a", " o p q r s", " b b b b", " a x y", " k a"]


def supervised(kind, policy=None, data=None, trainer=None, library=trl_ext, **settings):
    """An SFT or DPO trainer of ours, or of `library`, that takes 2 steps of plain SGD on all 8 rows."""
    columns = {"completion": ANSWERS} if kind == "SFT" else {"chosen": ANSWERS, "rejected": ANSWERS[::-1]}
    return getattr(library, f"{kind}Trainer")(
        model() if policy is None else policy,
        args=getattr(library, f"{kind}Config")(**SUPERVISED | settings),
        train_dataset=dataset(**columns) if data is None else data,
        **{"processing_class": tokenizer()} | (trainer or {}),
    )
