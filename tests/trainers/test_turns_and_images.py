"""TRL's tools, environments and images, with a critic."""

import pytest
import tiny
import torch
import transformers
from PIL import Image
from test_critic_training import by_definition, with_random_head
from tiny import logged, ppo, rollouts, trained, weights
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from trl.chat_template_utils import qwen2_5_chat_template

from trl_ext import ValueModel
from trl_ext.rl import sampler

CALL = '<tool_call>\n{"name": "double", "arguments": {"n": 21}}\n</tool_call><|im_end|>'


def byte_tokenizer(template, *special):
    words = ["<|im_end|>", "<pad>", *special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=words[0],
        pad_token=words[1],
        extra_special_tokens=list(special),
        chat_template=template,
        padding_side="left",
    )


def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    return 2 * n


class Desk:
    def reset(self, **row):
        self.calls = 0

    def double(self, n: int) -> int:
        """Doubles a number.

        Args:
            n: The number.
        """
        self.calls += 1
        return 2 * n

    def get_reward(self):
        return float(self.calls)


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize("source", [{"tools": [double]}, {"environment_factory": Desk}], ids=["tools", "environment"])
def test_gae_steps_over_tool_output(source, critic, monkeypatch):
    tokenizer, sample = byte_tokenizer(qwen2_5_chat_template, "<|im_start|>"), sampler.sample

    def call_then_sample(model, prompts, settings, *rest, **options):
        if "42" in tokenizer.decode(prompts[0]):
            return sample(model, prompts, settings | {"max_new_tokens": 5}, *rest, **options)
        return [tokenizer.encode(CALL), tokenizer.encode("No.<|im_end|>")]

    monkeypatch.setattr(sampler, "sample", call_then_sample)
    trainer = ppo(
        tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048),
        data=tiny.dataset([[{"role": "user", "content": "Twice?"}]] * 2),
        trainer=source | {"processing_class": tokenizer},
        **{
            "per_device_train_batch_size": 2,
            "max_completion_length": 200,
            "whiten_advantages": False,
            "lam": 0.95,
            "critic": critic,
        },
    )
    seen, before = rollouts(with_random_head(trainer)), weights(trainer)
    trainer.train()
    batch = seen[0]
    is_tool = batch.tool_mask[0] == 0
    assert (
        "42" in tokenizer.decode(batch.completion_ids[0][is_tool])
        and logged(trainer, "tools/failure_frequency")[0] == 0
    )
    chosen = batch.completion_mask[0].bool() & ~is_tool
    values = batch.old_values[0][chosen].tolist()
    rewards = [0.0] * (len(values) - 1) + [float(batch.rewards[0].sum())]
    assert batch.advantages[0][chosen].tolist() == pytest.approx(by_definition(rewards, values, 0.95), abs=1e-4)
    assert not batch.advantages[0][is_tool].any()
    assert not any(torch.equal(weight, before[name]) for name, weight in weights(trainer).items())


def test_a_rollout_func_marks_the_environments_tokens():
    def rollout(prompts, trainer):
        return {
            "prompt_ids": [[7]] * 4,
            "completion_ids": [[8, 9, 9, 0]] * 4,
            "logprobs": None,
            "env_mask": [[1, 0, 0, 1]] * 4,
        }

    plain = {"critic": "none", "gamma": 0.5, "reward_normalization": "none"}
    trainer = ppo(reward=lambda **_: [8] * 4, trainer={"rollout_func": rollout}, **plain)
    seen = rollouts(trainer)
    trainer.train()
    assert seen[0].advantages[0].tolist() == [4, 0, 0, 8]


def vision_model():
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    tokenizer = byte_tokenizer(template, "<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", chat_template=template, num_additional_image_tokens=1
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny.config(vocab_size=len(tokenizer)), image_token_index=2
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config), processor


@pytest.mark.parametrize("critic", ["separate", "shared", "probe"])
def test_a_critic_sees_the_image(critic):
    (model, processor), colours = vision_model(), ["red", "blue"] * 2
    images = [Image.new("RGB", (8, 8), colour) for colour in colours]
    data = tiny.dataset([[{"role": "user", "content": "?"}]] * 4, image=images, colour=colours, completion=["x"] * 4)
    settings = {"critic": critic, "max_steps": 60, "shuffle_dataset": False, "max_completion_length": 2, "beta": 0.01}
    trainer = ppo(
        model,
        lambda colour, **_: [float(name == "red") for name in colour],
        data,
        {"processing_class": processor},
        **settings
        | {"demo_ratio": 0.5, "demo_ratio_decay": 0.5}
        | ({"learning_rate": 1e-4, "max_steps": 12} if critic == "probe" else {"vf_coef": 10.0}),
    )
    seen = rollouts(trainer)
    trained(trainer).save_model()
    assert logged(trainer, "objective/kl")[0] == 0
    assert seen[-1].old_values[:, 0].tolist() == pytest.approx([1, -1, 1, -1], abs=0.4)
    chat = [{"role": "user", "content": [{"type": "image", "image": images[0]}, {"type": "text", "text": "?"}]}]
    inputs = processor.apply_chat_template(
        [chat], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert ValueModel.from_pretrained("out")(**inputs)[0, -1] > 0.5
    trainer.args.max_steps += 2
    assert trainer.step([chat] * 2, trainer.generate([chat] * 2), [1, 1])["policy/skipped_updates"] == 0


def test_an_encoder_decoder_is_refused_in_memory_and_on_disk():
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, d_model=8, d_ff=8, num_layers=1)
    )
    for source in (model, tiny.save(model, "t5")):
        with pytest.raises(ValueError, match="t5 is an encoder-decoder"):
            ppo(source)
