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


class Growth:
    """How far a process's resident memory, mapped files included, rises above what it is now.

    The system may take back the pages of libraries that have not run lately, which would hide as much growth.
    So `read` is to be called between steps, and adds those that were missing both before a step and after.
    """

    def __init__(self, pid):
        self.folder = Path(f"/proc/{pid}")
        self.empty, self.libraries = self.resident("VmRSS"), self.resident("RssFile")
        self.reset()

    def resident(self, field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", (self.folder / "status").read_text())[1])

    def reset(self):
        (self.folder / "clear_refs").write_text("5")
        self.peak, self.files_at_reset = 0, self.resident("RssFile")

    def read(self):
        """The peak since the last reset."""
        reclaimed = max(self.libraries - max(self.files_at_reset, self.resident("RssFile")), 0)
        peak = max(self.peak, self.resident("VmHWM") + reclaimed - self.empty)
        self.reset()
        self.peak = peak
        return peak


class Worker(subprocess.Popen):
    """Runs `script`, which is to call `serve`. Its growth is from after the warm-up."""

    def __init__(self, script, *arguments, environment=None):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (environment or {})
        command = [sys.executable, "-X", "faulthandler", script, json.dumps(arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.stdout.readline()
        self.growth, self.steps = Growth(self.pid), []

    def step(self):
        self.begin_step()
        return self.end_step()

    def begin_step(self):
        print(file=self.stdin, flush=True)

    def end_step(self):
        if not (line := self.stdout.readline()):
            raise RuntimeError(f"the worker for {self.args[-1]} ended with status {self.wait()}")
        self.growth.read()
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


def figures_at_wait(process):
    """The fine-tuning scripts print their figures, and then wait for a line."""
    return json.loads(next(line for line in process.stdout if line.startswith('{"waits')))


def go_on(process):
    print(file=process.stdin, flush=True)
    return figures_at_wait(process)


def finetune(folder, *options, shape=()):
    """The figures of finetune_smollm2.py under `stepkit run`, with its growth from after its imports.

    `training_growth` leaves out the peak of loading the model.
    """
    script = Path(__file__).with_name("finetune_smollm2.py")
    command = [sys.executable, "-m", "stepkit", "run", *options, script, folder, *map(str, shape)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        figures_at_wait(process)
        growth = Growth(process.pid)
        go_on(process)
        loading = growth.read()
        growth.reset()
        figures, training = go_on(process), growth.read()
        report = process.communicate("\n")[0]
    return figures | {"growth": max(loading, training), "training_growth": training, "report": report}
