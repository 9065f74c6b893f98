"""A step's buffers, ops and calls, and their file format."""

import json
import numbers
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from .._files import write_whole

FORMAT = "stepkit-trace"
VERSION = 2
LARGEST_FILE = 128 << 20
_LIMIT = f"the limit is {LARGEST_FILE >> 20} MiB"


class Op(NamedTuple):
    """One piece of work. Buffers are numbered by their place in the trace's `sizes`."""

    ms: float
    reads: Sequence[int]
    writes: Sequence[int]
    other_bytes: int = 0
    """Memory in use during this op that cannot be swapped."""


class Call(NamedTuple):
    """A part of an op that can be run again later, to make its `writes` anew from its `reads`."""

    ms: float
    reads: Sequence[int]
    writes: Sequence[int]
    op: int
    """The op in which it first runs."""
    other_bytes: int = 0
    """Memory that it needs while it runs, besides its buffers."""


class Trace:
    """Buffers, in bytes, the ops that use them, and the calls that could recompute them.

    A buffer lives from its first op to its last. A persistent buffer always lives, and the trace repeats. A
    buffer that only calls use is a temporary: it counts in the ops' `other_bytes`, unless a plan holds it.
    The temporaries in `overwritten` cannot be held. `other_at_start` is how much of each op's `other_bytes`
    is in use during a replay just before that op; by default all of it.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        ops: Iterable[Op],
        persistent: Iterable[int] = (),
        calls: Iterable[Call] = (),
        overwritten: Iterable[int] = (),
        other_at_start: Iterable[int] = (),
    ) -> None:
        try:
            self._sizes = _integers("sizes", sizes, bits=63)
            self._ops = tuple(_op(f"ops[{i}]", op) for i, op in enumerate(_items("ops", ops)))
            self._persistent = tuple(sorted(set(_integers("persistent", persistent))))
            self._calls = tuple(_call(f"calls[{i}]", call) for i, call in enumerate(_items("calls", calls)))
            self._overwritten = tuple(sorted(set(_integers("overwritten", overwritten))))
            self._other_at_start = _integers("other_at_start", other_at_start, bits=63)
            self._native = _core.Trace(*self._arguments())
        except (TypeError, ValueError) as error:
            raise type(error)(f"Trace: {error}") from None

    def _arguments(self) -> tuple[Any, ...]:
        return self._sizes, self._ops, self._persistent, self._calls, self._overwritten, self._other_at_start

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def ops(self) -> tuple[Op, ...]:
        return self._ops

    @property
    def persistent(self) -> tuple[int, ...]:
        return self._persistent

    @property
    def calls(self) -> tuple[Call, ...]:
        return self._calls

    @property
    def overwritten(self) -> tuple[int, ...]:
        return self._overwritten

    @property
    def other_at_start(self) -> tuple[int, ...]:
        return self._other_at_start

    def __reduce__(self) -> tuple[type["Trace"], tuple[Any, ...]]:
        return Trace, self._arguments()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __repr__(self) -> str:
        counts = f"{len(self._sizes)} buffers ({len(self._persistent)} persistent), {len(self._ops)} ops"
        return f"<Trace of {counts}{f', {len(self._calls)} calls' if self._calls else ''}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that every later release can load. A failure leaves an existing file as it was."""
        head = {"format": FORMAT, "version": VERSION, "sizes": self._sizes, "persistent": self._persistent}
        head |= {"overwritten": self._overwritten, "other_at_start": self._other_at_start}
        ops, calls = (
            ",\n".join(json.dumps(each._asdict()) for each in rows) for rows in (self._ops, self._calls)
        )
        text = f'{json.dumps(head)[:-1]}, "ops": [\n{ops}\n], "calls": [\n{calls}\n]}}\n'
        if len(text) > LARGEST_FILE:
            raise ValueError(f"Trace.save: this trace is too large for a file; {_LIMIT}")
        write_whole(path, text)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Read a saved trace, of at most 128 MiB."""
        with Path(path).open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        try:
            if len(data) > LARGEST_FILE:
                raise ValueError(f"the file is too large; {_LIMIT}")
            return cls(*_fields_of(_parse(data)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Trace.load: {path}: {str(error).removeprefix('Trace: ')}") from None


def _parse(data: bytes) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(fields := dict(pairs)) < len(pairs):
            key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise ValueError(f"the key {_show(key)} is repeated")
        return fields

    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"the file is damaged, or is not JSON ({error})") from None


def _fields_of(document: Any) -> tuple[Any, ...]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'this is not a trace: expected an object with "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) not in (int, float) or version not in range(1, VERSION + 1):
        raise ValueError(
            f"version is {version!r}, but this release reads 1 and {VERSION}; a later one may read it"
        )
    optional = ["persistent", "calls", "overwritten", "other_at_start"]
    _check_keys(
        "the trace", document, {"format", "version", "sizes", "ops"}, optional[: 1 if version == 1 else None]
    )
    persistent, calls, *others = (document.get(key, ()) for key in optional)
    return (
        document["sizes"],
        _rows("ops", document["ops"], Op),
        persistent,
        _rows("calls", calls, Call),
        *others,
    )


def _rows(place: str, rows: object, kind: type[Op] | type[Call]) -> list[Op | Call]:
    made = []
    for i, fields in enumerate(_items(place, rows)):
        _check_keys(f"{place}[{i}]", fields, {*kind._fields} - {"other_bytes"}, ["other_bytes"])
        made.append(kind(**fields))
    return made


def _check_keys(place: str, fields: object, required: set[str], optional: list[str]) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{place} is {_show(fields)}; expected an object")
    if missing := required - fields.keys():
        raise ValueError(f"{place} has no {min(missing)!r}")
    if unknown := fields.keys() - required - {*optional}:
        raise ValueError(f"{place} has the unknown key {_show(min(unknown))}")


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _items(place: str, items: Any) -> Iterable[Any]:
    if isinstance(items, (list, tuple)) or (
        isinstance(items, Iterable) and not isinstance(items, (str, bytes, Mapping))
    ):
        return items
    raise TypeError(f"{place} is {_show(items)}; expected a list")


def _integer(place: str, value: Any, bits: int) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{place} is {_show(value)}; expected an integer")
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{place} is {_show(number)}; expected at least 0 and under 2^{bits}")
    return number


def _integers(place: str, values: Any, bits: int = 31) -> tuple[int, ...]:
    return tuple(
        value if type(value) is int and 0 <= value < 1 << bits else _integer(f"{place}[{i}]", value, bits)
        for i, value in enumerate(_items(place, values))
    )


def _op(place: str, op: Any) -> Op:
    if not isinstance(op, (tuple, list)) or len(op) not in (3, 4):
        raise TypeError(f"{place} is {_show(op)}; expected an Op")
    ms, reads, writes, other_bytes = Op(*op)
    if type(ms) is not float and (isinstance(ms, bool) or not isinstance(ms, numbers.Real)):
        raise TypeError(f"{place}.ms is {_show(ms)}; expected a number")
    return Op(
        float(min(max(ms, -1e300), 1e300) if isinstance(ms, numbers.Rational) else ms),
        _integers(f"{place}.reads", reads),
        _integers(f"{place}.writes", writes),
        _integer(f"{place}.other_bytes", other_bytes, 63),
    )


def _call(place: str, call: Any) -> Call:
    if not isinstance(call, (tuple, list)) or len(call) not in (4, 5):
        raise TypeError(f"{place} is {_show(call)}; expected a Call")
    *work, op, other_bytes = Call(*call)
    ms, reads, writes, other = _op(place, (*work, other_bytes))
    return Call(ms, reads, writes, _integer(f"{place}.op", op, 31), other)
