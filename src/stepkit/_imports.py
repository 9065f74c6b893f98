"""Hooks into a program's imports, so that it loads the modules that it would load without stepkit."""

import importlib.machinery
import itertools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}
_hidden: dict[str, dict[str, types.ModuleType]] = {}  # a top-level module with its submodules


class _Finder:
    """It finds nothing itself, and only changes how a module that the other finders have found is loaded."""

    @classmethod
    def find_spec(
        cls, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting and name not in _hidden:
            return None
        finders = [
            each for each in sys.meta_path[sys.meta_path.index(cls) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if not spec or spec.loader is None:  # a folder of that name with no code has no loader
            return None
        if name in _waiting:
            _call_after_loading(name, spec.loader)
        elif spec.origin == _hidden[name][name].__file__:
            _reveal_instead_of_loading(name, spec.loader)
        return spec

    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)


def _call_after_loading(name: str, loader: Any) -> None:
    def load_then_call(module: types.ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        for then in _waiting.pop(name, ()):
            then()

    loader.exec_module = load_then_call


def _reveal_instead_of_loading(name: str, loader: Any) -> None:
    modules = _hidden[name]

    def reveal(module: types.ModuleType) -> None:
        del loader.create_module, loader.exec_module
        sys.modules.update(_hidden.pop(name, {}))

    loader.create_module, loader.exec_module = lambda spec: modules[name], reveal


def after_import(name: str, then: Callable[[], None]) -> None:
    """Calls `then` once the program has imported a module: at once, if it has already.

    Importing a framework earlier would make it miss the variables that the program sets first.
    """
    if sys.modules.get(name):
        return then()
    _waiting.setdefault(name, []).append(then)
    _Finder.install()


def hide_standard_modules(loaded_before: Collection[str] | None = None) -> None:
    """Takes the standard library's modules that were loaded after Python's start out of `sys.modules`,
    or those that are not among the `loaded_before`.

    An import then searches the path, and so finds a program's own file of the same name. If it finds the
    standard file, it gets the hidden module: a second `threading` or `warnings` would not share its state.
    """
    files = importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader
    # Modules are listed in the order in which their imports ended.
    last_at_start = "__main__" if sys.flags.no_site else "site"
    if loaded_before is None:
        loaded_before = {last_at_start, *itertools.takewhile(last_at_start.__ne__, sys.modules)}
    for name in [each for each in sys.modules if each not in loaded_before]:
        if name in sys.stdlib_module_names and isinstance(
            getattr(sys.modules[name], "__loader__", None), files
        ):
            family = [each for each in sys.modules if each.partition(".")[0] == name]
            _hidden[name] = {each: sys.modules.pop(each) for each in family}
    _Finder.install()
