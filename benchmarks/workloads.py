"""What is timed. Both sides get the same model, data, sampling, epochs and optimiser steps."""

from dataclasses import dataclass, field, replace

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Workload:
    """One iteration is a rollout with its updates, or one supervised step."""

    method: str  # ppo, grpo, dpo, sft or kd
    model: str = SMOL  # an id, or a key of `inputs.SHAPES` for random weights
    teacher: str | None = None
    prompts: int = 16
    samples: int = 1  # for each prompt
    prompt_tokens: tuple[int, int] = (56, 140)
    new_tokens: int = 128
    epochs: int = 2
    beta: float = 0.05
    critic: str = "separate"
    lora: bool = False
    timed: str = "train"  # or "evaluate", or "save"
    iterations: int = 1  # timed, after one to warm up
    options: dict = field(default_factory=dict)  # of our config, beside its defaults
    peer_rows: int = 4  # the peer's micro-batch
    peer_options: tuple[dict, ...] = ({},)  # the fastest of these counts
    avx2: bool = False

    @property
    def rows(self) -> int:
        return self.prompts * self.samples


CHAT_PPO = Workload("ppo")
CHAT_GRPO = Workload("grpo", prompts=2, samples=8, epochs=1, beta=0.04, peer_rows=2)
MAIN = {
    "chat-ppo": CHAT_PPO,
    "chat-ppo-shared": replace(CHAT_PPO, critic="shared"),
    "chat-grpo": CHAT_GRPO,
    "dpo": Workload("dpo", prompts=4, prompt_tokens=(160, 320), new_tokens=48, iterations=2, peer_rows=1),
    "sft-critical": Workload("sft", prompts=8, iterations=2, peer_rows=1),
    "kd": Workload("kd", GPT, "openai-community/gpt2", prompts=4, prompt_tokens=(512, 512), iterations=2),
}

# Shapes that nothing was tuned on. A smaller model keeps the suite short.
SMALL = Workload("ppo", GPT, prompts=8, prompt_tokens=(16, 48), new_tokens=32, epochs=1, peer_rows=8)
SMALL_GRPO = replace(SMALL, method="grpo", prompts=2, samples=4)
WIDTH = {
    "small": SMALL,
    "one-prompt": replace(SMALL, prompts=1, iterations=3),
    "128-prompts": replace(SMALL, prompts=128, new_tokens=8, prompt_tokens=(12, 24), peer_rows=32),
    "long-prompts": replace(SMALL, prompts=4, prompt_tokens=(400, 500), new_tokens=8, peer_rows=1),
    "long-answers": replace(SMALL, prompts=2, prompt_tokens=(12, 24), new_tokens=320),
    "uneven": replace(SMALL, prompt_tokens=(12, 400), new_tokens=16, peer_rows=4),
    "lora": replace(SMALL, lora=True),
    "avx2": replace(SMALL, avx2=True),
    "evaluation": replace(SMALL_GRPO, timed="evaluate", iterations=2),
    "saving": replace(SMALL_GRPO, timed="save", iterations=20),
}
GROWTH = {
    "ten-times-rows": replace(SMALL, prompts=80),
    "ten-times-length": replace(SMALL, prompt_tokens=(160, 480), new_tokens=320),
}

GPU_PPO = Workload("ppo", "0.5B", prompts=64, prompt_tokens=(64, 512), new_tokens=256, peer_rows=8)
GPU = {
    "gpu-ppo-0.5B": GPU_PPO,
    "gpu-ppo-1.5B": replace(
        GPU_PPO,
        model="1.5B",
        new_tokens=128,
        peer_rows=2,
        peer_options=({}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 16}),
    ),
    "gpu-grpo-0.5B": replace(
        GPU_PPO,
        method="grpo",
        prompts=8,
        samples=8,
        epochs=1,
        beta=0.0,
        peer_rows=32,
        peer_options=({}, {"use_transformers_continuous_batching": True}),
    ),
}
# The GPU suite at a size that a CPU runs in seconds, to try the command.
TOY = {
    name.replace("gpu", "toy"): replace(
        GPU[name], model="toy", prompts=2, prompt_tokens=(4, 16), new_tokens=8, peer_options=({},)
    )
    for name in ("gpu-ppo-0.5B", "gpu-grpo-0.5B")
}

SUITES = {"main": MAIN, "width": WIDTH, "growth": GROWTH, "gpu": GPU, "toy": TOY}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
