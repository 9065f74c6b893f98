"""Turns in which the ways' steps are cut into slices, and the slices alternate.

A shared machine's speed wanders by a tenth within seconds, so two steps that run one after the other meet
different machines. Here each way has a process, and only one is let run at a time, for a part of its step.
"""

import select
import signal
import time

from stepkit._bench.turns import Turns

# A slice is long enough that filling the caches again takes a small part of it.
SLICE_MS = 50
MOST_WHOLE_STEPS = 16  # in a row


class SlicedTurns(Turns):
    """`workers` has a Worker for each way. Each must have run a step, whose time sets its share of a turn.

    A budget times the ops of some steps, and must not be stopped in those. So after a step whose figures have
    `next_runs_whole`, the next runs by itself, before the turn, and does not count.
    """

    def __init__(self, workers):
        super().__init__(workers)
        self.workers = workers
        self.figures = {way: [] for way in workers}

    def take_turn(self, order):
        for way, worker in self.workers.items():
            most = len(worker.steps) + MOST_WHOLE_STEPS
            while worker.steps[-1].get("next_runs_whole"):
                assert len(worker.steps) < most, f"{way}: its steps do not repeat"
                worker.step()
        expected_ms = {way: (self.ms[way] or [self.workers[way].steps[-1]["ms"]])[-1] for way in order}
        # All have the same number of slices, so that they end together.
        count = max(round(min(expected_ms.values()) / SLICE_MS), 1)
        slices, running = {way: [] for way in order}, list(order)
        try:
            for worker in self.workers.values():
                worker.send_signal(signal.SIGSTOP)
                worker.begin_step()
            while running:
                for way in list(running):
                    worker, start = self.workers[way], time.perf_counter()
                    worker.send_signal(signal.SIGCONT)
                    if select.select([worker.stdout], [], [], expected_ms[way] / count / 1e3)[0]:
                        running.remove(way)
                    worker.send_signal(signal.SIGSTOP)
                    slices[way].append((start, time.perf_counter()))
        finally:
            for worker in self.workers.values():
                worker.send_signal(signal.SIGCONT)
        for way, worker in self.workers.items():
            self.figures[way].append(step := worker.end_step())
            began, ended = step["start"], step["start"] + step["ms"] / 1e3
            self.ms[way].append(1e3 * sum(max(min(to, ended) - max(at, began), 0) for at, to in slices[way]))
