"""Step time against the process's peak resident memory. Each way has a process, and they take turns."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import swap_models
from swap_ways import CPU_WORKLOADS, context_for, forward_and_backward, plot

import stepkit

WARM_UP, ROUNDS = 2, 7
ROOMY = 2**50


def serve(workload, way, budget):
    """Runs a step for each line of input."""
    model, batch = CPU_WORKLOADS[workload]()
    if "checkpointing" in way:
        swap_models.checkpointed(model)
    context = context_for(way, budget, "cpu")
    for _ in sys.stdin:
        with stepkit.Timer("cpu") as timer:
            forward_and_backward(model, batch, context)
        figures = {"ms": timer.ms}
        if budget:
            figures |= {name: n for name, n in vars(context.report()).items() if isinstance(n, (int, float))}
        print(json.dumps(figures), flush=True)


class Worker(subprocess.Popen):
    def __init__(self, workload, way, budget=None):
        command = [sys.executable, __file__, json.dumps([workload, way, budget])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.way, self.steps = way, []

    def step(self):
        print(file=self.stdin, flush=True)
        self.steps.append(json.loads(self.stdout.readline()))
        self.peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])
        return self.steps[-1]

    @property
    def ms(self):
        return statistics.median(step["ms"] for step in self.steps[WARM_UP:])


@pytest.mark.parametrize("workload", CPU_WORKLOADS)
def test_time_against_memory(show, device, workload):
    if device != "cpu":
        pytest.skip("for the CPU")

    def needs(way):
        with Worker(workload, way, ROOMY) as probe:
            return probe.step()

    saved = needs("swapping")["peak_bytes"]
    ways = {"plain": ["plain"], "half": ["swapping", saved // 2], "checkpointing": ["checkpointing"]}
    if workload == "transformer":
        ways |= {f"{share:.0%}": ["swapping", int(share * saved)] for share in (1, 0.75, 0.25, 0.125)}
        ways["both"] = ["checkpointing and swapping", needs("checkpointing")["peak_bytes"] // 3]
        ways["save_on_cpu"] = ["save_on_cpu"]
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(workload, *way)) for name, way in ways.items()}
        for _ in range(WARM_UP + ROUNDS):
            for worker in workers.values():
                worker.step()

    plain = workers["plain"]
    for name, worker in workers.items():
        line = (
            f"{workload}, {name}: {worker.ms:.0f} ms ({worker.ms / plain.ms:.2f}x) at {worker.peak >> 20} MiB"
        )
        last, targets = worker.steps[-1], {}
        if worker.way == "swapping" and (reported := last["unswapped_peak_bytes"] - last["peak_bytes"]):
            fall = (plain.peak - worker.peak) / reported
            line += f", moved {last['moved_bytes'] / saved:.0%}"
            line += f", fell by {fall:.0%} of the {reported >> 20} MiB reported"
            targets["80%"] = fall >= 0.8
        if (workload, name) == ("transformer", "half"):
            targets["1.3x"] = worker.ms <= 1.3 * plain.ms
        show(line, targets)
    points = [(worker.way, worker.peak, worker.ms) for worker in workers.values()]
    show(f"plot: {plot(f'cpu_{workload}', f'A {workload} on the CPU', 'peak resident memory', points)}", {})


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
