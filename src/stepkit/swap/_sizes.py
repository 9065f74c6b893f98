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

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", start=1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}
_TEXT = re.compile(r"\s*((?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e[+-]?[0-9]{1,2})?)\s*([a-z]*|%)\s*")
_EXPECTED = "expected a number of bytes, or text such as '8GiB', '500 MB' or '80%'"


class ParsedSize(NamedTuple):
    amount: Fraction
    is_share: bool = False

    def on(self, device: int) -> int:
        return min(int(self.amount * (memory_of(device) if self.is_share else 1)), UNLIMITED)


def parse_size(caller: str, argument: str, size: object) -> ParsedSize:
    fault = f"{caller}: {argument} is {size!r}"
    if isinstance(size, str):
        match = _TEXT.fullmatch(size.lower())
        if not match or match[2] not in (*_UNITS, "%"):
            raise ValueError(f"{fault}; {_EXPECTED}")
        if match[2] == "%":
            if (share := Fraction(match[1]) / 100) > 1:
                raise ValueError(f"{fault}; expected at most 100%")
            return ParsedSize(share, is_share=True)
        amount = Fraction(match[1]) * _UNITS[match[2]]
    elif isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{fault}; {_EXPECTED}")
    elif isinstance(size, numbers.Integral):
        amount = Fraction(int(size))
    elif math.isfinite(size):
        amount = Fraction(float(size))
    else:
        raise ValueError(f"{fault}; {_EXPECTED}")
    if amount < 0 or 0 < amount < 1:
        raise ValueError(f"{fault}; {_EXPECTED}")
    return ParsedSize(amount)


def parse_limit(caller: str, argument: str, size: object) -> ParsedSize:
    return parse_size(caller, argument, UNLIMITED if size is None else size)


def memory_of(device: int) -> int:
    return host_limit() if device == CPU else _core.cards()[device][3]
