"""Runs a script or a module as Python would."""

import builtins
import contextlib
import functools
import importlib.machinery
import importlib.util
import marshal
import os
import pkgutil
import runpy
import shutil
import subprocess
import sys
import threading
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import _startup
from ._imports import hide_standard_modules

_PYC_HEADER_BYTES = 16


def _python_and_its_options() -> list[str]:
    """The start of this process's command line, up to `-m stepkit` or the path of the `stepkit` command."""
    *words, launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if not getattr(sys.modules["__main__"], "__spec__", None):
        return words
    # The -m may be joined to the options before it and to the name after it, as in `-umstepkit`.
    options = (launcher.partition("m")[0] if launcher.startswith("-") else words.pop()).removesuffix("m")
    return words if options == "-" else [*words, options]


def _python_command(name: str) -> str | None:
    """The script behind a command such as `torchrun`, unless a file here has that name."""
    path = None if os.path.exists(name) else shutil.which(name)
    if not path:
        return None
    with open(path, "rb") as file:
        start = file.read(512)
    if not (start.startswith(b"#!") and b"python" in start):
        raise ValueError(f"{name} is no Python script. Name the script that it would run, without {name}")
    return path


class Program:
    """A module, a source or compiled file, a folder or zip file with a `__main__.py`, or `-` for stdin.

    It reads a file at once, so that a wrong name is an error before anything else is done.
    """

    def __init__(self, command: Sequence[str], is_module: bool) -> None:
        self._name, *self._arguments = command[1:] if command[0] == "--" else command
        if not is_module:
            self._name = _python_command(self._name) or self._name
        self._is_module, self._process = is_module, os.getpid()
        self._error: BaseException | None = None
        self._source: bytes | None = None
        # Python makes the path absolute, but leaves any `..` in it.
        self._path = os.getcwd() if self._name in ("", ".") else os.path.join(os.getcwd(), self._name)
        if self._name == "-" and not is_module:
            self._path, self._source = "<stdin>", sys.stdin.buffer.read()
        elif not is_module and not pkgutil.get_importer(self._path):
            self._source = Path(self._name).read_bytes()

    def is_in_fork(self) -> bool:
        return os.getpid() != self._process

    def start_ranks_under(self, launcher: Sequence[str]) -> list[subprocess.Popen[bytes]]:
        """Lightning's DDP starts the other ranks by running the program again. They now get these arguments
        of Python's before it. Returns the list that they are added to.
        """
        name = self._name
        again = (
            [["-m", name], ["-m", f"{name}.__main__"]]
            if self._is_module
            else [[os.path.abspath(name)], [name]]
        )
        ranks: list[subprocess.Popen[bytes]] = []
        construct: Any = subprocess.Popen.__init__

        @functools.wraps(construct)
        def start(process: Any, args: Any, *others: Any, **options: Any) -> None:
            is_rank = (
                isinstance(args, list | tuple)
                and any(list(args[: 1 + len(words)]) == [sys.executable, *words] for words in again)
                and "LOCAL_RANK" in (options.get("env") or ())
            )
            construct(process, [args[0], *launcher, *args[1:]] if is_rank else args, *others, **options)
            if is_rank:
                ranks.append(process)

        subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
        return ranks

    def _search_path(self) -> list[str]:
        """Under -P, -I or PYTHONSAFEPATH, Python adds no entry for a module or file, so none for stepkit."""
        is_safe = getattr(sys.flags, "safe_path", sys.flags.isolated)  # Python 3.10 has only -I
        rest = _startup.given_path[0 if is_safe else 1 :]
        if self._is_module:
            first = os.getcwd()
        elif self._source is None:
            return [self._path, *rest]
        else:
            real = os.path.realpath(self._name)  # for a pipe, such as /dev/fd/63, this names no file
            first = os.path.dirname(real if os.path.exists(real) and self._name != "-" else self._name)
        return rest if is_safe else [first, *rest]

    def _compile(self, source: bytes) -> tuple[types.CodeType, object]:
        """Returns the code, and the loader that `__main__` gets."""
        machinery, magic = importlib.machinery, importlib.util.MAGIC_NUMBER
        if not self._path.endswith(".pyc") and not source.startswith(magic):
            loader = machinery.SourceFileLoader("__main__", self._path)
            code = compile(source, self._path, "exec", dont_inherit=True)
            return code, machinery.BuiltinImporter if self._name == "-" else loader
        if not source.startswith(magic):
            raise RuntimeError("Bad magic number in .pyc file")
        return marshal.loads(source[_PYC_HEADER_BYTES:]), machinery.SourcelessFileLoader(
            "__main__", self._path
        )

    def _execute(self) -> None:
        command = [*["-m"] * self._is_module, self._name, *self._arguments]
        sys.orig_argv = [*_python_and_its_options(), *command]
        sys.argv = [command[0], *self._arguments]
        sys.path[:] = self._search_path()
        hide_standard_modules()
        sys.modules["__main__"] = types.ModuleType("__main__")
        main = vars(sys.modules["__main__"])
        if sys.version_info < (3, 14):
            main["__annotations__"] = {}
        main["__builtins__"] = builtins
        if self._source is None:
            # This is what Python itself calls. `run_module` would take `__main__` away again before the exit.
            name = self._name if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
        else:
            code, loader = self._compile(self._source)
            main.update(__file__=self._path, __cached__=None, __loader__=loader)
            exec(code, main)

    def run(self) -> int:
        """Returns the exit status that Python would have, or 1 after Ctrl-C: see `pass_on_interrupt`."""
        try:
            self._execute()
            error = None
        except BaseException as raised:
            error = raised
        status = self._end_with(error) if error is not None else 0
        if not self.is_in_fork():
            # As Python does at exit, stop the program's thread pools and join its threads.
            with contextlib.suppress(KeyboardInterrupt):
                threading._shutdown()  # type: ignore[attr-defined]
        return status

    def _end_with(self, error: BaseException) -> int:
        """Prints what Python prints for an exception that ends a program, and returns the exit status."""
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                return error.code or 0
            with contextlib.suppress(Exception):
                print(error.code, file=sys.stderr or sys.__stderr__)
            return 1
        details = sys.last_type, sys.last_value, sys.last_traceback = _without_our_frames(error)
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        try:
            sys.excepthook(*details)
        except SystemExit as stop:
            return self._end_with(stop)
        except BaseException as failure:
            print("Error in sys.excepthook:", file=sys.stderr)
            sys.__excepthook__(*_without_our_frames(failure))
            print("\nOriginal exception was:", file=sys.stderr)
            sys.__excepthook__(*details)
        self._error = error
        return 1

    def pass_on_interrupt(self) -> None:
        """If Ctrl-C ended the program, raises it again, and does not print it again.

        Python then shuts down and dies by SIGINT, which is what makes a shell's loop or `make` stop too.
        """
        if isinstance(self._error, KeyboardInterrupt):
            sys.excepthook = lambda *details: None
            raise self._error


def _without_our_frames(
    error: BaseException,
) -> tuple[type[BaseException], BaseException, types.TracebackType | None]:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return type(error), error.with_traceback(frames), frames


def output_folder(name: str) -> Path:
    folder = Path(name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write in {folder}; name another folder with -o")
    return folder


def print_result(text: str) -> None:
    """The program may have replaced or closed sys.stdout, and a pipe's reader may have gone."""
    if sys.__stdout__:
        with contextlib.suppress(OSError, ValueError):
            print(text, file=sys.__stdout__, flush=True)


def print_problem(text: str) -> None:
    if sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):
            # In one write, so that the lines of several processes do not run together.
            print(f"stepkit: {text}\n", end="", file=sys.__stderr__, flush=True)
