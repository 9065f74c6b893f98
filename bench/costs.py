"""What a way adds to the plain step, from turns that they took together.

A figure in which more work seems to take less time is noise. It is given as None, and is not printed.
"""

import contextlib

import stepkit
from stepkit._bench.turns import Estimate, Turns, estimate

LEAST_TURNS = 6  # Fewer turns give no 95% interval.
MOST_TURNS = 400  # An estimate takes time in proportion to the square of the turns.
PRECISION = 0.015  # This is half the width of a narrow interval, as a share of its ratio.


def waited(device, way):
    """The way, followed by a wait for the device."""
    return lambda: (way(), stepkit.synchronize(device))


def repeated(way, count):
    """A way that is too quick to time alone."""

    def run():
        for _ in range(count):
            way()

    return run


def compare(ways, seconds, around=contextlib.nullcontext):
    return narrow(Turns(ways, around), seconds)


def narrow(turns, seconds, precision=PRECISION):
    """Takes turns until every ratio to the first way has a narrow interval, or `seconds` have passed."""
    plain, *others = turns.ms

    def is_precise():
        ratios = (turns.ratio(way, plain) for way in others)
        is_narrow = all(high - low <= 2 * precision * value for value, low, high in ratios)
        return is_narrow or len(turns.ms[plain]) >= MOST_TURNS

    return turns.run(LEAST_TURNS, seconds, is_precise)


def slowdown(turns, way, plain, *less_work):
    """The way's time over the plain way's. It is noise if it is below 1, or below that of any `less_work`."""
    ratio = turns.ratio(way, plain)
    return (
        ratio
        if all(ratio.value >= turns.ratio(other, plain).value for other in (plain, *less_work))
        else None
    )


def added_us(turns, way, calls):
    """The microseconds that the way adds to each of the plain way's `calls`. Noise can make it negative."""
    pairs = zip(turns.ms[way], turns.ms["plain"], strict=True)
    return estimate([1e3 * (own - plain) / calls for own, plain in pairs])


def added_cell(added, spec):
    return cell(added if added.value >= 0 else None, spec)


def cost_share(turns, way, peer):
    """The time that the way adds to the plain step, over the time that its peer adds.

    One turn's own quotient can have a divisor near zero. So the interval comes from how far each turn lies
    from the quotient of the two estimates, which is the delta method.
    """
    own_cost, peer_cost = (turns.ratio(each, "plain").value - 1 for each in (way, peer))
    if own_cost < 0 or peer_cost <= 0:
        return None
    share, times = own_cost / peer_cost, zip(turns.ms[way], turns.ms[peer], turns.ms["plain"], strict=True)
    middle, low, high = estimate(
        [(own - plain - share * (theirs - plain)) / plain for own, theirs, plain in times]
    )
    return Estimate(share, share + (low - middle) / peer_cost, share + (high - middle) / peer_cost)


def cell(figure, spec=".3f"):
    return "NOISE (more work took less time)" if figure is None else format(figure, spec)


def at_most(figure, limit):
    """The verdict on a target, for `show`."""
    return None if figure is None else figure.value <= limit
