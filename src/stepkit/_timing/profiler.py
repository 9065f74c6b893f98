import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _core, _frameworks
from .._arguments import whole_number
from .._devices import resolve, warn_if_cpu_only
from .figures import Profile, Row
from .tables import Table, Unit, as_text, scope_tables

# Modules for saving are imported on use; they would double the time of `import stepkit`.
if TYPE_CHECKING:
    from pathlib import Path

_SUFFIXES = (".csv", ".json", ".html", ".htm")


class Profiler(_core.Profiler):
    """Times named scopes, which nest, on the GPU and on the host. Only reading the figures waits for the GPU.

    Use `with profiler.scope(name):`, `scope(name)` as a decorator, or `start(name)` and `stop(name)`,
    from any thread. Call `step()` after each iteration; the first `warmup` are dropped.

    `device=None` means CUDA if the process is using it when a scope starts.
    """

    def __init__(self, device: Any = None, *, warmup: int = 1, enabled: bool = True) -> None:
        caller = type(self).__name__
        if device is None:
            warn_if_cpu_only(caller)
        index = None if device is None else resolve(caller, device)
        warmup = whole_number(caller, "warmup", warmup, most=2**62, least=0)
        self._recording = _core.Recording(index, warmup, bool(enabled), _frameworks)
        super().__init__(self._recording)

    @property
    def enabled(self) -> bool:
        return self._recording.enabled

    def enable(self) -> None:
        self._recording.enabled = True

    def disable(self) -> None:
        """Time no new scope. Those that are open are still timed to their end."""
        self._recording.enabled = False

    def step(self) -> None:
        """End an iteration."""
        self._recording.step()

    def reset(self) -> None:
        """Clear the figures. There is no second warm-up."""
        self._recording.reset()

    def rows(self) -> list[Row]:
        """A dict for each scope that has ended, parents first. `host_ms` is a total."""
        return self._profile().rows()

    def table(self, unit: str = "ms") -> str:
        """The figures as text, in `"s"`, `"ms"` or `"us"`."""
        scale = Unit(f"{type(self).__name__}.table", unit)
        return as_text(self._tables(self._profile(), scale))

    def save(self, path: str | os.PathLike[str]) -> "Path":
        """Write `.csv` (the rows), `.json` (a Chrome trace, for Perfetto) or `.html`. Returns the path.

        Under torch.distributed, a rank above 0 adds `.rankN` to a name that does not have its number.
        """
        from pathlib import Path

        from .ranks import own_path

        if (suffix := Path(path).suffix).lower() not in _SUFFIXES:
            raise ValueError(
                f"{type(self).__name__}.save: {os.fspath(path)!r} ends in {suffix!r}; "
                "expected '.csv', '.json' or '.html'"
            )
        target = own_path(Path(path))
        self._write(self._profile(with_timeline=suffix.lower() != ".csv"), target)
        return target

    def _repr_html_(self) -> str:
        """For a notebook."""
        from .._pages import in_frame
        from .page import as_page

        tables = self._tables(profile := self._profile(with_timeline=True), Unit("save", "ms"))
        return in_frame(
            as_page(profile, tables), min(260 + 27 * sum(3 + len(each.lines) for each in tables), 1500)
        )

    def _write(self, profile: Profile, path: "Path") -> None:
        from .._files import write_whole
        from .exports import as_csv, as_trace
        from .page import as_page

        if (suffix := path.suffix.lower()) in (".csv", ".json"):
            write_whole(path, as_csv(profile) if suffix == ".csv" else as_trace(profile))
        else:
            write_whole(path, as_page(profile, self._tables(profile, Unit("save", "ms"))))

    def _profile(self, with_timeline: bool = False) -> Profile:
        return Profile(self._recording, self._layer_label, with_timeline)

    def _layer_label(self, layer: int, parent_tag: int) -> str:
        return str(layer)

    def _tables(self, profile: Profile, unit: Unit) -> list[Table]:
        return scope_tables(profile, unit)


def timed(scope: _core.Scope, function: Callable[..., Any]) -> Callable[..., Any]:
    """Implements `Profiler.scope` as a decorator. Called from C++."""
    import inspect

    if not callable(function):
        raise TypeError(f"Profiler.scope: cannot decorate an object of type {type(function).__name__}")
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise TypeError(
            "Profiler.scope: a generator or coroutine returns before it does its work, so a decorator would "
            "time nothing. Use `with` inside it, between one yield or await and the next"
        )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return function(*args, **kwargs)

    return call
