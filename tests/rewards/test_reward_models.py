"""A reward model scores text as it did while `trl.RewardTrainer` trained it."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from test_rewards import classifier
from tiny import logged, ppo, replay, trained
from tokenizers.processors import TemplateProcessing

from trl_ext.rewards import ModelReward

TEXTS = {"prompt": ["a b", "c", "<end> d", "e"], "chosen": [" c", " d e f g", " h", " f <eos>"]}
CHATS = {
    "prompt": [[{"role": "user", "content": text}] for text in ("a b", "c", "d")],
    "chosen": [[{"role": "assistant", "content": text}] for text in ("c", "d e f g", "h")],
    "tools": [None, json.dumps([{"name": "x"}]), "[]"],
    "chat_template_kwargs": [{"mood": mood} for mood in "klm"],
}
TEMPLATE = "{{ bos_token }} {{ mood }} {% if tools %}{{ tools[0].name }} {% endif %}" + tiny.TEMPLATE + "<eos>"


def tokenizer(marks="<end> $A", pad="<pad>"):
    made = tiny.tokenizer(pad=pad, template=TEMPLATE)
    made.backend_tokenizer.post_processor = TemplateProcessing(marks, special_tokens=[("<end>", 3), ("<eos>", 0)])
    made.bos_token = "<end>"
    return made


def reward_trainer(model, rows, processing_class, **arguments):
    data = Dataset.from_dict(rows | {"rejected": rows["chosen"][::-1]})
    args = trl.RewardConfig(**tiny.SUPERVISED | {"output_dir": "judge"})
    return trl.RewardTrainer(model, args, train_dataset=data, processing_class=processing_class, **arguments)


def scores_in(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return pytest.approx(trainer.model.eval()(**batch).logits[: len(trainer.train_dataset), 0].tolist(), abs=1e-5)


def scores_of(reward, rows):
    return reward(prompts=rows["prompt"], completions=rows["chosen"], **rows)


def ids(text):
    return torch.tensor([[tiny.WORDS.index(word) for word in text.split()]])


@pytest.mark.parametrize("rows", [TEXTS, CHATS], ids=["text", "chats"])
@pytest.mark.parametrize("pad", ["<pad>", "<eos>", None])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_score_is_the_one_that_trl_trains(architecture, pad, rows):
    model = classifier(architecture, num_labels=1)
    ours = scores_of(ModelReward(model, tokenizer=tokenizer(pad=pad), batch_size=3), rows)
    assert model.config.pad_token_id is None
    assert ours == scores_in(reward_trainer(model, rows, tokenizer(pad=pad)))


@pytest.mark.parametrize(
    "lora",
    [None, {"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}],
    ids=["full", "lora", "lora without a task"],
)
def test_the_folder_that_trl_saves_gives_its_scores(lora, model_path):
    peft_config = lora and LoraConfig(init_lora_weights=False, **lora)
    trainer = trained(reward_trainer(model_path, TEXTS, tokenizer(), peft_config=peft_config))
    trainer.save_model()
    assert scores_of(ModelReward(Path("judge")), TEXTS) == scores_in(trainer)

    expected = trainer.model(input_ids=ids("<end> a b <eos>")).logits.item()
    policy = trained(ppo(reward="judge", data=tiny.dataset(["a "] * 4), trainer=replay({"a ": [8, 0]}), max_steps=1))
    assert logged(policy, "rewards/judge/mean") == pytest.approx([expected], abs=1e-5)


def test_an_adapter_needs_a_trained_head_in_it_or_in_its_base(model_path):
    reward_trainer(model_path, TEXTS, tokenizer(), peft_config=LoraConfig()).save_model("headless")
    get_peft_model(tiny.model(), LoraConfig(task_type="CAUSAL_LM")).save_pretrained("writer")
    for folder in ("headless", "writer"):
        with pytest.raises(ValueError, match=f"`{folder}` is not a trained reward model"):
            ModelReward(folder)

    base = tiny.save(classifier("llama", num_labels=1), "base")
    trainer = reward_trainer(base, TEXTS, tiny.tokenizer(), peft_config=LoraConfig(init_lora_weights=False))
    trainer.model.save_pretrained("bare")  # without a tokenizer
    assert scores_of(ModelReward("bare"), TEXTS) == scores_in(trainer)


@pytest.mark.parametrize("marks", ["<end> $A", "<end> $A <eos>"])
def test_special_tokens_appear_once_and_survive_the_cut(marks):
    model = classifier("llama", num_labels=1, max_position_embeddings=5)
    scores = ModelReward(model, tokenizer=tokenizer(marks))(
        ["a", "<end> a", "a", "a b c"], [" b", " b", " b <eos>", " d"]
    )
    read = ["<end> a b <eos>"] * 3 + ["<end> b c d <eos>"]
    assert scores == pytest.approx([model(ids(text)).logits.item() for text in read], abs=1e-5)


@pytest.mark.parametrize("change", ["patched", "hooked", "resized", "prompt tuned", "left in training mode"])
def test_a_changed_model_gives_what_its_own_forward_pass_gives(change):
    model, words = classifier("llama", num_labels=1, pad_token_id=tiny.PAD, attention_dropout=0.5), tiny.tokenizer()
    if change == "patched":
        model.model.layers[0].mlp.forward = torch.sin
    elif change == "hooked":
        model.score.register_forward_hook(lambda layer, inputs, output: output + 3)
    elif change == "resized":
        words.add_tokens("new")
        with pytest.raises(ValueError, match=r"no embedding for 'new' .* row 1"):
            ModelReward(model, tokenizer=words)(["a", "b"], [" c", " new"])
        model.resize_token_embeddings(len(words), mean_resizing=False)
    elif change == "prompt tuned":
        model = get_peft_model(model, PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)).eval()
    texts = ["a b", "c new d e f"]
    expected = [model(**words(text + "<eos>", return_tensors="pt")).logits.item() for text in texts]
    reward = ModelReward(model, tokenizer=words)
    model.train(change == "left in training mode")
    assert reward(texts, ["", ""]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["PPO", "GRPO"])
def test_one_tokenizer_for_two_models_is_refused(kind):
    models = [classifier(num_labels=1), classifier("llama", num_labels=1)]

    def build(rewards, tokenizers):
        return ppo(reward=rewards, trainer={"reward_processing_classes": tokenizers}, kind=kind, num_generations=2)

    with pytest.raises(ValueError, match=r"`reward_processing_classes` \(1\) must match"):
        build(models, tiny.tokenizer())
    build(models, [tiny.tokenizer(), tokenizer()])
    build([tiny.token_sum, models[0]], tiny.tokenizer())
