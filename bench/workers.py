"""Each way of running a step gets a process, so that the ways can take turns and be measured from outside."""

import ctypes
import gc
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path


def serve(warm_up, make_step):
    """`warm_up` loads the libraries' own code and buffers. Then a step is run for each line of input.

    A step may return a function that gives more figures, which is not timed.
    """
    warm_up()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if stepkit := sys.modules.get("stepkit"):
        stepkit.empty_cache()
    print("{}", flush=True)
    step = None
    for _ in sys.stdin:
        step = step or make_step()
        faults, start, processor_start = page_faults(), time.perf_counter(), time.process_time()
        more = step()
        figures = {
            "start": start,  # On Linux, all processes read the same clock.
            "ms": 1e3 * (time.perf_counter() - start),
            "processor_ms": 1e3 * (time.process_time() - processor_start),
            "faults": page_faults() - faults,
        }
        print(json.dumps(figures | (more() if more else {})), flush=True)


def page_faults():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


class Worker(subprocess.Popen):
    """Runs `script`, which is to call `serve`. Its memory is all that is resident, mapped files included."""

    def __init__(self, script, *arguments, environment=None):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (environment or {})
        command = [sys.executable, "-X", "faulthandler", script, json.dumps(arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.stdout.readline()
        self.reset_peak()
        self.empty, self.steps = self.resident("VmRSS"), []

    def resident(self, field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def reset_peak(self):
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def growth(self):
        """The peak since the last reset, above the size after the warm-up."""
        return self.resident("VmHWM") - self.empty

    def step(self):
        self.begin_step()
        return self.end_step()

    def begin_step(self):
        print(file=self.stdin, flush=True)

    def end_step(self):
        if not (line := self.stdout.readline()):
            raise RuntimeError(f"the worker for {self.args[-1]} ended with status {self.wait()}")
        self.steps.append(json.loads(line))
        return self.steps[-1]

    def median(self, figure, skip):
        return statistics.median(step[figure] for step in self.steps[skip:])

    def over(self, other, skip, figure="ms"):
        """The median ratio to another worker's steps of the same turns."""
        pairs = zip(self.steps[skip:], other.steps[skip:], strict=True)
        return statistics.median(own[figure] / theirs[figure] for own, theirs in pairs)


def take_turns(workers, rounds):
    """In one order, so that none runs twice in a row."""
    for _ in range(rounds):
        for worker in workers:
            worker.step()


def finetune(folder, *options, shape=()):
    """The figures of finetune_smollm2.py under `stepkit run`, with its growth from after its imports.

    `training_growth` leaves out the peak of loading the model.
    """
    script = Path(__file__).with_name("finetune_smollm2.py")
    command = [sys.executable, "-m", "stepkit", "run", *options, script, folder, *map(str, shape)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def when_it_waits(field):
            figures = json.loads(next(line for line in process.stdout if line.startswith('{"waits')))
            status = Path(f"/proc/{process.pid}/status").read_text()
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # starts a new peak
            print(file=process.stdin, flush=True)
            return figures, 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])

        _, empty = when_it_waits("VmRSS")
        _, loading = when_it_waits("VmHWM")
        figures, training = when_it_waits("VmHWM")
        report = process.stdout.read()
    return figures | {
        "growth": max(loading, training) - empty,
        "training_growth": training - empty,
        "report": report,
    }
