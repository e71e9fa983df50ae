"""The `trl-ext` command, and the parts of it that scripts use. Nothing heavy is imported until it is needed."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ..terminal import inert, one_line_errors

if TYPE_CHECKING:
    from .comparison import before_and_after
    from .flags import DPOFlags, GRPOFlags, PPOFlags, SFTFlags
    from .loading import load_data, on_tinker, trainer_options
    from .rewards import load_rewards
    from .running import parse_and_run

__all__ = ["DPOFlags", "GRPOFlags", "PPOFlags", "SFTFlags"]
__all__ += ["before_and_after", "load_data", "load_rewards", "on_tinker", "parse_and_run", "trainer_options"]
_TRAINERS = {
    "ppo": "train with PPO",
    "grpo": "train with GRPO",
    "sft": "fine-tune, with critical-token weights or a teacher",
    "dpo": "train on preferences with DPO",
}
_LAUNCHER_FLAGS = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
_EPILOG = """\
example:
  trl-ext ppo --model_name_or_path distilbert/distilgpt2 --dataset_name prompts.csv --reward_funcs rewards.py:score
  trl-ext report outputs/ppo

`trl-ext ppo --help` lists a trainer's flags, which a YAML file given with --config may hold too.
--accelerate_config NAME_OR_FILE or --num_processes N starts several processes."""


@one_line_errors()
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in _TRAINERS:
        _train(argv[0], argv[1:])
    else:
        arguments = _parser().parse_args(argv)
        import_module("..report.page", __package__).write_report(arguments.runs, arguments.output)
        print(inert(f"The report is in {arguments.output}"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "trl-ext",
        description="Actor-critic PPO for language models, on top of TRL.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("trl-ext"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _TRAINERS.items():
        commands.add_parser(name, help=summary)
    report = commands.add_parser("report", help="write one HTML page about one or more runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="an output folder or a checkpoint")
    report.add_argument("-o", "--output", default="report.html", help="the page to write (default: %(default)s)")
    return parser


def _train(command: str, flags: list[str]) -> None:
    launcher = argparse.ArgumentParser(f"trl-ext {command}", add_help=False, allow_abbrev=False)
    for name in ("accelerate_config", *_LAUNCHER_FLAGS):
        launcher.add_argument(f"--{name}")
    given, flags = launcher.parse_known_args(flags)
    launch = [word for name, value in vars(given).items() if value for word in (f"--{name}", value)]
    is_launched = "WORLD_SIZE" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ
    is_launched |= any(flag.startswith(("--ray_", "--tinker")) for flag in flags)  # other processes use the GPUs
    if launch or (not is_launched and import_module("torch").accelerator.device_count() > 1):
        from trl.cli.accelerate_config import resolve_accelerate_config_argument

        launch = ["-m", "accelerate.commands.launch", *resolve_accelerate_config_argument(launch)]
        os.execv(sys.executable, [sys.executable, *launch, "-m", "trl_ext", command, *flags])
    import_module(".commands", __package__).train(command, flags)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".commands", __package__), name)  # it uses them all
