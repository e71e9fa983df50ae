"""Models and generated data for a workload."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen2Config

VOCABULARY = 151_936
# Hidden size, feed-forward size, layers and heads of Qwen2.5, and a toy for trying the GPU suite on a CPU.
SHAPES = {"0.5B": (896, 4864, 24, 14), "1.5B": (1536, 8960, 28, 12), "toy": (32, 64, 2, 4)}
NAMES = ["Ana", "Ben", "Chloe", "Dev", "Elif", "Farid", "Grace", "Hiro"]
THINGS = ["apples", "pencils", "stamps", "marbles", "tickets", "cookies"]
EVENTS = ["buys {} more", "gives {} to a friend", "finds {} in a drawer", "sells {} at the market", "wins {} at a fair"]


def load_tokenizer(name):
    if name not in SHAPES:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        # TRL 1.12 needs a pad token other than EOS. Neither of these is ever sampled in practice.
        tokenizer.pad_token = "<repo_name>" if tokenizer.chat_template else tokenizer.convert_ids_to_tokens(188)
        return tokenizer
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w1", padding_side="left")


def load_model(workload, name=None):
    name = name or workload.model
    if name not in SHAPES:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    hidden, feed_forward, layers, heads = SHAPES[name]
    config = Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        # EOS gets a chance of about 3 / new_tokens at each step, which makes lengths ragged.
        bias = torch.zeros(VOCABULARY)
        bias[0], bias[1] = 0.7 * torch.tensor(3 * VOCABULARY / workload.new_tokens).log(), -30
        model.lm_head.bias = torch.nn.Parameter(bias)
    return model


def text(workload, tokenizer, rng, tokens):
    """A word problem of about `tokens` tokens."""
    if workload.model in SHAPES:
        return " ".join(f"w{rng.randrange(3, VOCABULARY)}" for _ in range(tokens))
    name, thing = rng.choice(NAMES), rng.choice(THINGS)
    story = f"{name} has {rng.randrange(100, 900)} {thing}."
    question = f" How many {thing} does {name} have now?"
    while len(tokenizer(story + question).input_ids) < tokens - 5:
        story += f" Then {name} {rng.choice(EVENTS).format(rng.randrange(2, 40))}."
    return story + question


def prompts(workload, tokenizer):
    """The prompts of every iteration, as chats if the model has a template."""
    rng = random.Random(0)

    def as_prompt(content):
        return [{"role": "user", "content": content}] if tokenizer.chat_template else content

    overhead = len(prompt_ids(tokenizer, as_prompt("")))
    return [
        as_prompt(text(workload, tokenizer, rng, rng.randint(*workload.prompt_tokens) - overhead))
        for _ in range(workload.prompts)
    ]


def prompt_ids(tokenizer, prompt):
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def free_reward(completion_ids):
    return sum(completion_ids) % 10 / 10
