"""The film reviews that the commands train on when given no data, and the settings that are tuned for them."""

from argparse import Namespace
from importlib.resources import files

from datasets import Dataset, DatasetDict

from .parsing import Settings

SFT_SETTINGS = {"max_steps": 20, "per_device_train_batch_size": 8, "learning_rate": 5e-5, "save_strategy": "no"}
DPO_SETTINGS = SFT_SETTINGS | {"learning_rate": 1e-5}
_ONLINE = {
    "max_completion_length": 24,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 128,
    "num_generations_eval": 8,
    "num_iterations": 1,
    "max_steps": 36,
    "learning_rate": 1e-4,
    "beta": 0.1,
    "logging_steps": 2,
    "save_strategy": "no",
}
GRPO_SETTINGS = _ONLINE | {"num_generations": 4, "beta": 0.3, "disable_dropout": True}
_HELD_OUT = 32


def ppo_settings(given: Namespace) -> Settings:
    """PPO's settings. Those of the critic suit only a shared head, and are left out if the flags ask for another."""
    is_shared = given.critic in (None, "shared") and not (given.tinker or given.value_model_name_or_path)
    critic = {"critic": "shared", "value_learning_rate": 1e-3, "lam": 0.95}
    return _ONLINE | (critic if is_shared and not given.adaptive_lam_alpha else {})


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath("data", name).read_text(encoding="utf-8").splitlines()


def _split(rows: list[dict]) -> DatasetDict:
    return DatasetDict(train=Dataset.from_list(rows[:-_HELD_OUT]), test=Dataset.from_list(rows[-_HELD_OUT:]))


def openings() -> DatasetDict:
    """The first words of reviews, as `prompt`."""
    return _split([{"prompt": line} for line in _lines("review_openings.txt")])


def _review_pairs() -> list[dict]:
    """Each opening that ends in "is" or "was", with a kind and an unkind way to go on."""
    prompts = [line for line in _lines("review_openings.txt") if line.endswith((" is", " was"))]
    endings = [line.split(" | ") for line in _lines("review_endings.txt")]
    return [
        {"prompt": opening, "chosen": f" {kind}", "rejected": f" {unkind}"}
        for row, opening in enumerate(prompts)
        for kind, unkind in endings[row % 4 :: 4]
    ]


def preferences() -> DatasetDict:
    """Openings with a kind ending as `chosen` and an unkind one as `rejected`."""
    return _split(_review_pairs())


def completed() -> DatasetDict:
    """Openings with kind and unkind endings in turn, as `completion`."""
    pairs = enumerate(_review_pairs())
    return _split(
        [{"prompt": pair["prompt"], "completion": pair["chosen" if row % 2 else "rejected"]} for row, pair in pairs]
    )
