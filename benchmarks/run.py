"""Time trl-ext beside its peers, one process at a time, and print a table.

    python benchmarks/run.py                    # the main suite
    python benchmarks/run.py width chat-grpo    # suites or single workloads, from workloads.py

Run nothing else meanwhile. The first run installs TRL 1.12 into benchmarks/.peer.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from workloads import SUITES, WORKLOADS

HERE = Path(__file__).parent
OLD_TRL = HERE / ".peer"
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
COLUMNS = ["workload", "side", "seconds", "speed-up", "tokens", "tokens/s", "peak GB"]
COLUMNS += ["sampling / scoring / update", "matrix rate", "start-up", "warm-up"]


def table_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def install_old_trl():
    if not (OLD_TRL / "trl").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", OLD_TRL, "trl==1.12.0"], check=True
        )


def figures(script, *arguments, **variables):
    """Run a script in a process of its own, and read the JSON on its last line."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    done = subprocess.run([sys.executable, HERE / script, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script} {arguments} failed:\n{done.stderr[-3000:]}")
    print(script, *arguments, line := done.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(line)


def peer_variables(is_ppo, bf16):
    variables = {"ACCELERATE_MIXED_PRECISION": "bf16" if bf16 else "no"}
    if is_ppo:
        install_old_trl()
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(OLD_TRL), os.environ.get("PYTHONPATH")]))
    return variables


def run_peer(name, machine):
    workload = WORKLOADS[name]
    variables = peer_variables(workload.method == "ppo", machine["bf16"] and not workload.avx2) | (
        AVX2 if workload.avx2 else {}
    )
    runs = []
    for options in workload.peer_options:
        try:
            runs.append(figures("worker.py", name, "peer", json.dumps(options), **variables))
        except RuntimeError as error:
            if "OutOfMemoryError" not in str(error):
                raise
            print(f"The peer ran out of memory on {name} with {options}.", file=sys.stderr)
    return min(runs, key=lambda run: run["seconds"])


def compare(names, rounds, machine):
    print(table_row(COLUMNS), table_row(["---"] * len(COLUMNS)), sep="\n")
    peers = {}  # workloads that differ only in our settings share the peer's runs
    for name in names:
        workload, pairs = WORKLOADS[name], []
        for turn in range(rounds):
            ours = figures("worker.py", name, "ours", json.dumps(workload.options), **AVX2 if workload.avx2 else {})
            key = turn, repr(replace(workload, critic="separate", options={}))
            peers[key] = peers.get(key) or run_peer(name, machine)
            pairs.append((ours, peers[key]))
        ratios = [peer["seconds"] / ours["seconds"] for ours, peer in pairs]
        speed_up = f"{median(ratios):.2f}x" + (f" ({min(ratios):.2f}-{max(ratios):.2f})" if rounds > 1 else "")
        for side, side_runs in zip(("trl-ext", "peer"), zip(*pairs, strict=True), strict=True):
            print(row(name, side, side_runs, speed_up if side == "trl-ext" else "", machine), flush=True)


def row(name, side, runs, speed_up, machine):
    def typical(key):
        return median(run[key] for run in runs)

    tokens, seconds = typical("prompt_tokens") + typical("completion_tokens"), typical("seconds")
    phases = " / ".join(
        f"{median(run['phases'].get(phase, 0) for run in runs):.1f}" for phase in ("sampling", "scoring", "update")
    )
    share = f"{typical('flop') / seconds / machine['flops']:.0%}" if typical("flop") else ""
    cells = [
        name,
        side,
        f"{seconds:.2f}",
        speed_up,
        f"{tokens:.0f}",
        f"{tokens / seconds:.0f}",
        f"{typical('memory') / 1e9:.2f}",
    ]
    return table_row([*cells, phases, share, f"{typical('start_up'):.1f}", f"{typical('warm_up'):.1f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["main"], help=f"of {[*SUITES, *WORKLOADS]}")
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs of each side")
    arguments = parser.parse_args()
    machine = figures("machine.py")
    print(f"{machine['name']}: {machine['flops'] / 1e9:.0f} GFLOP/s in {'bf16' if machine['bf16'] else 'fp32'}\n")
    names = [name for asked in arguments.names for name in SUITES.get(asked, [asked])]
    compare(names, arguments.rounds, machine)


if __name__ == "__main__":
    main()
