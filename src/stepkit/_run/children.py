"""Passes the settings of `stepkit run` on to the Python processes that a script starts, however it does so.

Two variables do that: one has the settings, and PYTHONPATH makes Python run `child_site/sitecustomize.py`.
They are set for children alone, so the script's own `os.environ` stays as it is.
"""

import functools
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._imports import after_import
from .._script import print_problem

_SITE = str(Path(__file__).with_name("child_site"))
_IGNORES_PATH = re.compile(r"-[bBdiOPqRsuvx]*[EIS]\w*")


def _with_site(path: str | bytes | None = None) -> str:
    entries = os.fsdecode(path).split(os.pathsep) if path else []
    return os.pathsep.join([_SITE, *(entry for entry in entries if entry != _SITE)])


class Children:
    """It lasts for the rest of the process."""

    def __init__(self) -> None:
        self._settings = ""
        self._on_start: Callable[[bool], None] = lambda is_worker: None
        self._putenv = os.putenv
        self._wrap_os()
        self._wrap_popen()
        after_import("multiprocessing.process", self._wrap_multiprocessing)

    def pass_on(self, settings: str, on_start: Callable[[bool], None]) -> None:
        """A child of `multiprocessing` calls `on_start` first, with whether it is a DataLoader's worker."""
        self._settings, self._on_start = settings, on_start
        self._putenv("PYTHONPATH", _with_site(os.environ.get("PYTHONPATH")))
        self._putenv("STEPKIT_RUN", settings)

    def _completed(self, environment: Mapping[Any, Any]) -> dict[str, Any]:
        given = {os.fsdecode(name): value for name, value in environment.items()}
        return given | {"PYTHONPATH": _with_site(given.get("PYTHONPATH")), "STEPKIT_RUN": self._settings}

    def _wrap_os(self) -> None:
        """`os.environ` passes its changes on through `putenv` and `unsetenv`."""

        def keeping_site(change: Any) -> Any:
            @functools.wraps(change)
            def call(name: Any, *value: Any) -> None:
                change(name, *value)
                if os.fsdecode(name) == "PYTHONPATH":
                    self._putenv(name, _with_site(*value))

            return call

        def completing(start: Any) -> Any:
            @functools.wraps(start)
            def call(path: Any, argv: Any, env: Any, **options: Any) -> Any:
                return start(path, argv, env if env is None else self._completed(env), **options)

            return call

        os.putenv, os.unsetenv = keeping_site(os.putenv), keeping_site(os.unsetenv)
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            setattr(os, name, completing(getattr(os, name)))

    def _wrap_popen(self) -> None:
        construct: Any = subprocess.Popen.__init__

        @functools.wraps(construct)
        def start(process: Any, args: Any, *others: Any, **options: Any) -> None:
            _say_if_out_of_reach(args)
            if options.get("env") is not None:
                options["env"] = self._completed(options["env"])
            construct(process, args, *others, **options)

        subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]

    def _wrap_multiprocessing(self) -> None:
        kind = sys.modules["multiprocessing.process"].BaseProcess
        bootstrap = kind._bootstrap

        @functools.wraps(bootstrap)
        def announce_and_run(process: Any, *args: Any, **kwargs: Any) -> Any:
            home = getattr(vars(process).get("_target"), "__module__", None) or ""
            self._on_start(home.startswith("torch.utils.data."))
            return bootstrap(process, *args, **kwargs)

        kind._bootstrap = announce_and_run


def _say_if_out_of_reach(command: object) -> None:
    """Only for a script or a module. Libraries start Python with `-c` to ask it about itself."""
    if not isinstance(command, list | tuple) or not command or str(command[0]) != sys.executable:
        return
    options = list(itertools.takewhile(lambda word: word.startswith("-"), map(str, command[1:])))
    if "-c" not in options and (option := next(filter(_IGNORES_PATH.fullmatch, options), None)):
        print_problem(f"the script starts Python with {option}, so no budget is kept in that process")
