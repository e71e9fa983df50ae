"""What is timed. Both sides get the same model, data, sampling, epochs and optimiser steps."""

from dataclasses import dataclass, replace

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Workload:
    """One iteration is a rollout with its updates, or one supervised step."""

    method: str
    model: str = SMOL  # an id, or a key of `inputs.SHAPES` for random weights
    prompts: int = 16
    samples: int = 1  # for each prompt
    prompt_tokens: tuple[int, int] = (56, 140)
    new_tokens: int = 128
    epochs: int = 2
    beta: float = 0.05
    critic: str = "separate"
    lora: bool = False
    timed: str = "train"  # or "evaluate", or "save"
    iterations: int = 2  # timed, after one to warm up
    peer_rows: int = 4  # the peer's micro-batch: the fastest of those that fit
    peer_options: tuple[dict, ...] = ({},)  # the best of these counts
    avx2: bool = False

    @property
    def rows(self) -> int:
        return self.prompts * self.samples


CHAT_PPO = Workload("ppo")
CHAT_GRPO = Workload("grpo", prompts=2, samples=8, epochs=1, beta=0.04)
MAIN = {
    "chat-ppo": CHAT_PPO,
    "chat-ppo-shared": replace(CHAT_PPO, critic="shared"),
}
SUITES = {"main": MAIN}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
