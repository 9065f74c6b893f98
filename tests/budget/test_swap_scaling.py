"""The work of a step grows only as fast as its layers. bench/ has the times."""

import itertools
import sys

import emulated
import pytest
from deep_steps import STEPS


def calls_in_two_steps(make_step, layers):
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        step = make_step(layers)
        step(), step()
    finally:
        sys.setprofile(None)
    return next(count)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow(but="[weights]")
def test_calls_are_linear_in_layers(name):
    STEPS[name](20)()  # which imports what it needs
    # Up to 64 buffers are polled at each op, so the count is linear only above that.
    few, many = (calls_in_two_steps(STEPS[name], layers) for layers in (150, 450))
    assert many < 4 * few


@pytest.mark.emulator
@pytest.mark.parametrize("name", STEPS)
def test_native_work_is_linear_in_layers(name):
    """That build counts the basic blocks of stepkit's C++ that run, in the engine and the planner too."""

    def work(layers):
        step, before = STEPS[name](layers), emulated.blocks_run()
        step(), step()
        return emulated.blocks_run() - before

    few, many = work(250), work(750)
    assert few < many < 4 * few
