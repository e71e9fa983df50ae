"""Times, token counts and peak memory of one process."""

import resource
import time
from collections import defaultdict

import torch
from transformers import TrainerCallback


def now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Meter(TrainerCallback):
    """Marks the end of each iteration. Counts start after the first, which warms up."""

    def __init__(self, steps_per_iteration=1):
        self.steps_per_iteration = steps_per_iteration
        self.marks = []
        self.phases = defaultdict(float)
        self.prompt_tokens = self.completion_tokens = 0

    def mark(self):
        self.marks.append(now())

    def on_train_begin(self, args, state, control, **kwargs):
        self.mark()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % self.steps_per_iteration == 0:
            self.mark()

    @property
    def warm(self):
        return len(self.marks) > 1

    def count(self, prompt_tokens, completion_tokens):
        self.prompt_tokens += self.warm * prompt_tokens
        self.completion_tokens += self.warm * completion_tokens

    def watch(self, owner, name, phase):
        """Charge calls of `owner.name` that keep no gradient to `phase`."""
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start = now()
            result = function(*args, **kwargs)
            if self.warm and (phase == "sampling" or not torch.is_grad_enabled()):
                self.phases[phase] += now() - start
            return result

        setattr(owner, name, timed)

    def report(self, started):
        iterations = len(self.marks) - 2
        seconds = self.marks[-1] - self.marks[1]
        phases = self.phases | {"update": seconds - sum(self.phases.values())}
        on_gpu = torch.cuda.is_available()
        return {
            "seconds": seconds / iterations,
            "start_up": self.marks[0] - started,
            "warm_up": self.marks[1] - self.marks[0],
            "prompt_tokens": self.prompt_tokens / iterations,
            "completion_tokens": self.completion_tokens / iterations,
            "phases": {name: total / iterations for name, total in phases.items()},
            "memory": torch.cuda.max_memory_allocated()
            if on_gpu
            else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
