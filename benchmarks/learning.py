"""Compare how our PPO, TRL 1.12's PPO and GRPO learn, and draw the curves.

    python benchmarks/learning.py                  # every task
    python benchmarks/learning.py counting race    # some tasks, or the timed race on sentiment

Each method tries its settings on one seed, and the best is run on three others. Finished runs are kept in
benchmarks/.cache/runs.jsonl, so the command can be stopped and started again. Run nothing else during the race.
"""

import argparse
import json
from statistics import mean, median

from run import HERE, figures, peer_variables, table_row

RUNS = HERE / ".cache/runs.jsonl"
TUNING_SEED, SEEDS = 100, (0, 1, 2)
METHODS = ("PPO", "TRL 1.12", "GRPO")
ROLLOUTS = {"sentiment": 24, "sorting": 240, "counting": 60, "walking": 60}
EVALUATIONS = {"sentiment": 2, "sorting": 6, "counting": 6, "walking": 6}
MOST_KL = 6  # on sentiment


def grid(task, method):
    """The settings that a method may try: as many for each method."""
    if task == "sentiment":
        # Our scores are divided by their deviation, about 0.4, and the peer's are not. GRPO's KL is for each token.
        own = {
            "PPO": {"beta": 0.1, "value_learning_rate": 3e-4},
            "TRL 1.12": {"beta": 0.04},
            "GRPO": {"beta": 0.3, "num_generations": 4},
        }[method]
        tried = [(5e-5, 2), (1e-4, 1), (2e-4, 1)]
    else:
        own = {"beta": 0.0} | ({"num_generations": 8} if method == "GRPO" else {})
        tried = [(1e-4, 2), (3e-4, 1), (3e-4, 2), (1e-3, 1)]
    own |= {"lam": 0.95, "whiten_advantages": True} if method == "PPO" else {}  # as the peer has them
    return [own | {"learning_rate": rate, "num_iterations": epochs} for rate, epochs in tried]


def learn(task, method, settings, seed, bf16, rollouts=None, **options):
    request = {"task_name": task, "method": method, "rollouts": rollouts or ROLLOUTS[task], "settings": settings}
    request |= {"seed": seed, "bf16": bf16, **options}
    RUNS.parent.mkdir(exist_ok=True)
    RUNS.touch()
    for kept, result in map(json.loads, RUNS.read_text().splitlines()):
        if kept == request:
            return result
    variables = peer_variables(True, bf16) if method == "TRL 1.12" else {}
    result = figures("learner.py", json.dumps(request), **variables)
    with RUNS.open("a") as file:
        print(json.dumps([request, result]), file=file)
    return result


def last_quarter(run, key):
    points = [point[key] for point in run["training"][-len(run["training"]) // 4 :] if point.get(key) is not None]
    return mean(points) if points else float("nan")


def tuned(task, method, bf16):
    """The setting with the highest late training reward, among those that keep to the KL limit if any do."""

    def merit(settings):
        run = learn(task, method, settings, TUNING_SEED, bf16)
        excess = max(last_quarter(run, "kl") - MOST_KL, 0) if task == "sentiment" else 0
        return -excess, last_quarter(run, "reward")

    return max(grid(task, method), key=merit)


def compare(task, methods, bf16):
    print(f"\n{task}\n\n| method | setting | reward at half | final reward | by seed | KL | explained variance |")
    print(table_row(["---"] * 7))
    runs = {}
    for method in methods:
        settings = tuned(task, method, bf16)
        runs[method] = [learn(task, method, settings, seed, bf16, evaluations=EVALUATIONS[task]) for seed in SEEDS]
        half, end = ([run["held_out"][index] for run in runs[method]] for index in (EVALUATIONS[task] // 2, -1))
        cells = [f"{mean(point['reward'] for point in points):.3f}" for points in (half, end)]
        cells += [" / ".join(f"{point['reward']:.2f}" for point in end), f"{mean(point['kl'] for point in end):.2f}"]
        explained = mean(last_quarter(run, "explained_variance") for run in runs[method])
        print(table_row([method, settings, *cells, f"{explained:.2f}".replace("nan", "")]), flush=True)
    return runs


def draw(task, runs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = [("held_out", "tokens", "reward"), ("held_out", "kl", "reward"), ("training", "tokens", "reward")]
    for axes, (curve, x, y) in zip(figure.subplots(1, 3), panels, strict=True):
        for index, (method, seeds) in enumerate(runs.items()):
            lines = [[[point[key] for point in run[curve]] for key in (x, y)] for run in seeds]
            for xs, ys in lines:
                axes.plot(xs, ys, color=f"C{index}", alpha=0.25, linewidth=1)
            means = [[mean(values) for values in zip(*axis, strict=True)] for axis in zip(*lines, strict=True)]
            axes.plot(*means, color=f"C{index}", label=method, marker="o" if curve == "held_out" else None)
        axes.set(xlabel={"tokens": "sampled tokens", "kl": "KL"}[x], ylabel=f"{curve.replace('_', '-')} {y}")
        axes.locator_params(axis="x", nbins=5)
    figure.axes[0].legend(title=task)
    figure.savefig(HERE.parent / f"docs/images/learning-{task}.png", dpi=90)


def race(bf16):
    """Seconds of training until the last 128 completions average a reward of 0.85 at a KL of at most 6."""

    def cost(method, settings):
        run = learn("sentiment", method, settings, TUNING_SEED, bf16)
        reached = [point["cpu"] for point in run["training"] if point["reached"]]
        return min(reached, default=float("inf")), -last_quarter(run, "reward")

    shared = [settings | {"critic": "shared", "value_learning_rate": 1e-3} for settings in grid("sentiment", "PPO")]
    tried = {"PPO": shared, "TRL 1.12": grid("sentiment", "TRL 1.12")}
    best = {method: min(options, key=lambda settings: cost(method, settings)) for method, options in tried.items()}
    print(f"\nrace {best}\n\n| seed | side | seconds | rollouts | reached |\n" + table_row(["---"] * 5), flush=True)
    ratios = []
    for seed in SEEDS:
        seconds = []
        for method, settings in best.items():
            curve = learn("sentiment", method, settings, seed, bf16, rollouts=32, is_race=True)["training"]
            seconds.append(curve[-1]["seconds"])
            print(table_row([seed, method, f"{seconds[-1]:.1f}", len(curve), curve[-1]["reached"]]), flush=True)
        ratios.append(seconds[1] / seconds[0])
    print(f"\nspeed-up {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


def defaults(bf16):
    """Our tuned settings with single changes: on sentiment's tuning seed, and on three seeds of the other tasks."""
    print("\n| change on sentiment | reward | KL | explained variance |\n" + table_row(["---"] * 4))
    for change in ({}, {"lam": 1.0}, {"value_learning_rate": None}, {"cliprange_value": None}, {"beta": 0.05}):
        run = learn("sentiment", "PPO", tuned("sentiment", "PPO", bf16) | change, TUNING_SEED, bf16)
        late = [f"{last_quarter(run, key):.2f}" for key in ("reward", "kl", "explained_variance")]
        print(table_row([change, *late]), flush=True)
    print("\n| task | change | held-out reward |\n" + table_row(["---"] * 3))
    changes = [(task, {"lam": 1.0}) for task in ("sorting", "counting", "walking")]
    changes += [
        ("counting", {"lam": 1.0, **more})
        for more in ({"value_lam": 1.0, "adaptive_lam_alpha": 0.05}, {"critic": "none", "whiten_advantages": False})
    ]
    for task, change in changes:
        runs = [
            learn(task, "PPO", tuned(task, "PPO", bf16) | change, seed, bf16, evaluations=EVALUATIONS[task])
            for seed in SEEDS
        ]
        print(table_row([task, change, f"{mean(run['held_out'][-1]['reward'] for run in runs):.3f}"]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(ROLLOUTS), help=f"of {[*ROLLOUTS, 'race', 'defaults']}")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    arguments = parser.parse_args()
    bf16 = figures("machine.py")["bf16"]
    for task in arguments.tasks:
        if task in ROLLOUTS:
            draw(task, compare(task, arguments.methods, bf16))
        else:
            {"race": race, "defaults": defaults}[task](bf16)


if __name__ == "__main__":
    main()
