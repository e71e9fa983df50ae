"""The table that `log_completions` prints."""

from typing import Any

from trl.trainer.utils import print_prompt_completions_sample

from ..terminal import inert


def print_completions(logs: dict[str, Any], step: int, rows: int | None) -> None:
    """TRL's table of its `logs`, in which it would pass on the escape codes of prompts and completions."""
    extra = {name: [x if isinstance(x, list) else str(x) for x in cells] for name, cells in logs["extra"].items()}
    prompts, completions = (inert(list(logs[name])) for name in ("prompt", "completion"))
    print_prompt_completions_sample(
        prompts, completions, logs["rewards"], logs["advantages"], step, rows, extra=inert(extra)
    )
