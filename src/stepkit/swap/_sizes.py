"""Sizes such as 8GiB, 500 MB and 80%."""

import math
import numbers
import re
from fractions import Fraction
from typing import NamedTuple

from .. import _core
from .._devices import CPU
from ._host_memory import host_limit

Size = int | float | str
UNLIMITED = 2**60

# A prefix with an "i" is a power of 1024, and any other a power of 1000, as in Kubernetes.
_PREFIXES = {"": 1}
for _power, _name in enumerate(["kilo", "mega", "giga", "tera", "peta"], start=1):
    _PREFIXES |= dict.fromkeys([_name[0], _name], 1000**_power)
    _PREFIXES |= dict.fromkeys([f"{_name[0]}i", f"{_name[:2]}bi"], 1024**_power)
_UNITS = {prefix + end: factor for prefix, factor in _PREFIXES.items() for end in ("", "b", "byte", "bytes")}
_TEXT = re.compile(r"\s*((?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e[+-]?[0-9]{1,2})?)\s*([a-z]*|%)\s*")
# Text with no unit is bytes, as a shell would pass them. A number below this is refused as a forgotten unit.
_LEAST_WITHOUT_UNIT = 1000
_EXPECTED = "expected a number of bytes, or text such as '8GiB', '500 MB' or '80%'"


class ParsedSize(NamedTuple):
    amount: Fraction
    is_share: bool = False

    def on(self, device: int) -> int:
        return min(int(self.amount * (memory_of(device) if self.is_share else 1)), UNLIMITED)


def parse_size(caller: str, argument: str, size: object) -> ParsedSize:
    fault = f"{caller}: {argument} is {size!r}"
    if isinstance(size, str):
        match = _TEXT.fullmatch(re.sub("(?<=[0-9])_(?=[0-9])", "", size.lower()))
        if not match or match[2] not in (*_UNITS, "%"):
            raise ValueError(f"{fault}; {_EXPECTED}")
        if match[2] == "%":
            if (share := Fraction(match[1]) / 100) > 1:
                raise ValueError(f"{fault}; expected at most 100%")
            return ParsedSize(share, is_share=True)
        amount = Fraction(match[1]) * _UNITS[match[2]]
        if not match[2] and 0 < amount < _LEAST_WITHOUT_UNIT:
            raise ValueError(f"{fault}; {_ask_for_unit(float(amount))}")
    elif isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{fault}; {_EXPECTED}")
    elif isinstance(size, numbers.Integral):
        amount = Fraction(int(size))
    elif 0 < float(size) < 1:
        raise ValueError(f"{fault}; {_ask_for_unit(float(size))}")
    elif math.isfinite(size):
        amount = Fraction(float(size))
    else:
        raise ValueError(f"{fault}; {_EXPECTED}")
    if amount < 0 or 0 < amount < 1:
        raise ValueError(f"{fault}; {_EXPECTED}")
    return ParsedSize(amount)


def _ask_for_unit(number: float) -> str:
    other = f"{100 * number:g}%" if number <= 1 else f"{number:g}MiB"
    return f"expected a unit, as in '{number:g}GiB' or '{other}'"


def parse_limit(caller: str, argument: str, size: object) -> ParsedSize:
    return parse_size(caller, argument, UNLIMITED if size is None else size)


def memory_of(device: int) -> int:
    return host_limit() if device == CPU else _core.cards()[device][3]
