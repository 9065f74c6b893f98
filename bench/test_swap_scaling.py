"""Whether a step's cost a layer stays the same from 500 layers to 5,000."""

import time

import pytest
import torch
from deep_steps import STEPS

MOST_GROWTH = 2  # a quadratic step's cost a layer grows tenfold


def microseconds_a_layer(make_step, layers):
    """Of the set-up and the first step, which has no plan; and of the fastest later step."""
    times, start = [], time.perf_counter()
    step = make_step(layers)
    for _ in range(4):
        step()
        times.append(1e6 * (time.perf_counter() - start) / layers)
        start = time.perf_counter()
    return times[0], min(times[1:])


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_linear_in_layers(name, show):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    microseconds_a_layer(STEPS[name], 50)
    few, many = (microseconds_a_layer(STEPS[name], layers) for layers in (500, 5000))
    torch.set_num_threads(threads)
    growth = max(b / a for a, b in zip(few, many, strict=True))
    show(
        f"{name:<32} us a layer at 500 and 5,000: first step {few[0]:.0f} and {many[0]:.0f}, "
        f"later {few[1]:.0f} and {many[1]:.0f}",
        {f"<{MOST_GROWTH}x": growth < MOST_GROWTH},
    )
