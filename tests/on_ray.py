"""The scenarios of `test_ray.py`. They start Ray, so they run in a network namespace of their own."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import ray
import tiny
import torch
from accelerate.utils import gather_object
from peft import LoraConfig
from tiny import ANSWERS, COMPLETIONS, PROMPTS, logged, ppo, replay, rollouts, solo_logps, trained, weights
from torch.testing import assert_close
from transformers import TrainerCallback

from trl_ext.cli import main
from trl_ext.remote.ray_learners import train_on_ray


def without_staleness_it_matches_local_training():
    def dense(completion_ids, log_metric, **kwargs):
        log_metric("mine", 7.0)
        return [[token / 30 for token in ids] for ids in completion_ids]

    plain = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 6, "missing_eos_penalty": 0.5}
    demonstrations = {"demo_ratio": 1.0, "max_completion_length": 8, "demo_loss_coef": 1.0}
    stream = tiny.dataset(completion=ANSWERS).to_iterable_dataset()
    lora = {"peft_config": LoraConfig()}
    for producers, settings in [
        (2, {"trainer": replay(COMPLETIONS) | {"token_reward_funcs": dense}}),
        (1, {"kind": "GRPO", "num_generations": 2, "data": stream, "trainer": lora, "beta": 0.1} | demonstrations),
    ]:
        local = trained(ppo(**plain | settings))
        remote = trained(ppo(**plain | settings, ray_producers=producers, max_staleness=0))
        assert_close(weights(remote), weights(local), atol=1e-6, rtol=0)
        assert set(logged(remote, "ray/staleness")) == {0}
        for key in ("objective/scores", "mine"):
            assert logged(remote, key) == logged(local, key)


def stale_samples_carry_the_log_probs_of_the_policy_that_sampled():
    class Keep(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            versions.append({name: weight.clone() for name, weight in model.state_dict().items()})

    versions, model = [], tiny.model()
    trainer = ppo(trainer={"callbacks": [Keep()]}, critic="shared", num_iterations=1, ray_producers=1)
    seen = rollouts(trainer)
    trainer.train()
    assert logged(trainer, "ray/staleness") == [0, 1, 1, 1] and max(logged(trainer, "ray/queue_depth")) <= 2
    assert all(ratio != 1 for ratio in logged(trainer, "policy/ratio")[1:])
    for version, batch in enumerate(seen[1:]):
        model.load_state_dict(versions[version])
        prompt = batch.prompt_ids[0][batch.prompt_mask[0] == 1]
        completion = batch.completion_ids[0][batch.mask[0]]
        expected = solo_logps(model, prompt.tolist(), completion.tolist())[0]
        assert_close(batch.old_logps[0, : len(completion)], expected, atol=1e-5, rtol=0)


def environments_run_on_the_producers():
    from test_turns_and_images import Desk, byte_tokenizer, qwen2_5_chat_template

    tokenizer = byte_tokenizer(qwen2_5_chat_template, "<|im_start|>")
    policy = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    data = tiny.dataset([[{"role": "user", "content": "Twice?"}]] * 4)
    arguments = {"environment_factory": Desk, "processing_class": tokenizer}
    trainer = trained(ppo(policy, data=data, trainer=arguments, ray_producers=1))
    assert logged(trainer, "tools/call_frequency") == logged(trainer, "rewards/Desk/mean") == [0, 0]


def die_once(name):
    if not Path(name).exists():
        Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def it_learns_through_the_deaths_of_a_producer_and_a_learner():
    folder, settings = Path.cwd(), {"max_steps": 32, "num_iterations": 1, "per_device_train_batch_size": 8}
    settings["data"] = tiny.dataset([f"{first} {second}" for first in PROMPTS for second in PROMPTS])

    def likes_a(completion_ids, trainer_state, **kwargs):
        if trainer_state.global_step == 5:
            die_once(folder / "producer died")
        return [ids.count(7) / 6 for ids in completion_ids]

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 14 and args.process_index == 1:
                die_once(folder / "learner died")

    def train(checkpoint):
        remote = {"ray_producers": 1, "save_strategy": "steps", "save_steps": 4, "per_device_train_batch_size": 4}
        trainer = ppo(reward=likes_a, trainer={"callbacks": [Watch()]}, **settings | remote)
        make = trainer.make_rollout

        def note_prompts(samples, learns):
            prompts = gather_object([sample.prompt for sample in samples])
            with open(f"used{trainer.args.process_index}", "a") as file:
                print(json.dumps([trainer.state.global_step, prompts]), file=file)
            return make(samples, learns)

        trainer.make_rollout = note_prompts
        trainer.train(checkpoint)
        assert trainer.accelerator.num_processes == 2
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)

    train_on_ray(train, "out", learners=2)
    assert Path("producer died").exists() and Path("learner died").exists()
    used = [json.loads(line) for line in Path("used0").read_text().splitlines()]
    assert [step for step, _ in used] == [*range(14), *range(12, 32)]
    local_prompts = []
    local = trained(
        ppo(reward=lambda prompts, **kw: local_prompts.append(prompts) or likes_a(**kw), output_dir="local", **settings)
    )
    assert list(dict(used).values()) == local_prompts
    log = json.loads(Path("out/checkpoint-32/trainer_state.json").read_text())["log_history"]
    for rewards in ([entry["reward"] for entry in log], logged(local, "reward")):
        assert sum(rewards[:4]) / 4 < 0.3 and sum(rewards[-4:]) / 4 > 0.7, rewards


def the_command_names_bad_input():
    Path("rows.csv").write_text("prompt,n\na,1\n,2\n")
    with pytest.raises(SystemExit, match=r"Line 3 of rows\.csv has an empty prompt"):
        flags = "--dataset_name rows.csv --reward_funcs think_answer_format --ray_learners 1 --ray_producers 1"
        main(f"ppo --model_name_or_path {tiny.save(tiny.model(), 'model')} {flags}".split())


if __name__ == "__main__":
    ray.init(address="local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    for scenario in sys.argv[1:]:
        globals()[scenario]()
