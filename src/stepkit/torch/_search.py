"""Finds a script's models, and names them and their calls.

A script may call only parts of a model, as `generate` and Lightning do.
"""

import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ._compat import private

# Each search reads every object, and a script might make a new module for each batch.
MAX_SEARCHES = 32


class Found(NamedTuple):
    model: Module  # the outermost module that holds the given one
    others: list[Module]  # all other outermost modules
    optimizers: list[Any]


def kind_of(model: Module) -> str:
    return type(model if (inner := private.compiled_original(model)) is None else inner).__name__


def model_names(kinds: Sequence[str]) -> list[str]:
    """What the names of some models' layers begin with: nothing for a single one, and otherwise its class."""
    if len(kinds) == 1:
        return [""]
    return [
        kind if kinds.count(kind) == 1 else f"{kind}#{kinds[: place + 1].count(kind)}"
        for place, kind in enumerate(kinds)
    ]


class Models(Module):
    """Stands for several models at once, and keeps none alive."""

    def __init__(self, models: Sequence[Module] = ()) -> None:
        super().__init__()
        self.found = [weakref.ref(each) for each in models]

    def alive(self) -> list[Module]:
        return [model for ref in self.found if (model := ref()) is not None]

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set()
        for model, name in zip(models := self.alive(), model_names([*map(kind_of, models)]), strict=True):
            yield from model.named_modules(memo, name, remove_duplicate)


def activity_without_grad() -> str:
    """For a model's call. Libraries agree on the name of the function that generates text."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "generate":
        frame = frame.f_back
    return "generation" if frame else "evaluation"


def search(module: Module) -> Found:
    modules, holders, optimizers = [], {}, []
    for found in gc.get_objects():
        if issubclass(type(found), torch.optim.Optimizer):
            optimizers.append(found)
        elif issubclass(type(found), Module):
            modules.append(found)
            holders.update({id(child): found for child in private.children(found).values()})
    outermost = [each for each in modules if id(each) not in holders]
    while id(module) in holders:
        module = holders.pop(id(module))
    return Found(module, [each for each in outermost if each is not module], optimizers)
