"""A callback's EMA, kept in step with weights that other code updates, loads and saves."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._interrupts import uninterrupted
from ..torch import EMA
from ..torch._compat import patches, pruning, sharding
from ..torch._compat.events import Subscription
from ..torch._compat.members import all_modules
from ..torch._gradients import weights
from ..torch._gradients.ema_state import read_state
from ..torch._gradients.guard import only_creates_state
from ..torch._gradients.parameters import parameters_of, unwrapped
from ._methods import surround

NAME = "StepkitCallback"
_CHUNK = 1 << 20  # elements, which bounds a checksum's temporaries
_CASTS = torch.float32, torch.float16, torch.bfloat16


def _checksum(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """Of this rank's values, rounded to `dtype`. It is the same on every device."""
    values = sharding.local(tensor).detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for chunk in values.reshape(-1).split(_CHUNK):
        bits = chunk.to(dtype).float().view(torch.int32)
        total = 3 * total + (torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device) * bits).sum()
    return int(total)


def _whole(tensor: Tensor) -> Tensor:
    """A copy on the CPU. If the tensor is sharded, every rank must call this."""
    with torch.no_grad():
        return sharding.laid_out_like(tensor, None).to("cpu", copy=True)


class _Note(NamedTuple):
    """Checksums of a weight and its average, from a moment when the two belonged together."""

    weight: set[int]  # in each type, so that a weight which has only been cast still matches
    average: int


def _note_of(weight: Tensor, average: Tensor) -> _Note:
    return _Note({_checksum(weight, dtype) for dtype in _CASTS}, _checksum(average))


def _without_unmasked(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """A checkpoint whose pruning was made permanent still has the averages of the weights before masking."""
    saved, named = read_state(NAME, state)[0], weights.named_weights(model)
    pairs = zip(saved.names or (), saved.averages, strict=False)
    gone = {name + pruning.UNMASKED_SUFFIX for name in named}.intersection(saved.names or ()) - named.keys()
    kept = {name: average for name, average in pairs if name not in gone}
    return saved._replace(names=list(kept), averages=list(kept.values())).as_dict() if gone else state


class Averages:
    """Until `start` there is no EMA, and the other methods do nothing.

    The average of a weight that has been replaced starts again at the new value. Between runs any change is
    a replacement. During a run only `load_state_dict` is, since other writes, such as clamping, are training.
    """

    def __init__(self, discard_writes: bool) -> None:
        self._discard_writes = discard_writes
        self.ema: EMA | None = None
        self.model: nn.Module | None = None
        self.is_due = False  # an optimizer has stepped since the last update
        self.are_shown = False  # the model holds the averages
        self._showing = contextlib.ExitStack()
        self._notes: dict[str, _Note] = {}  # of the weights that may have been replaced since
        self._steps: Subscription | None = None  # the optimizers' hooks, during a run
        self._followed: list[Any] = []
        self._had_gradients = self._only_creates_state = False

    def start(self, model: nn.Module, decay: float, state: Mapping[str, Any] | None = None) -> None:
        """The averages start at the weights, or at an EMA's `state` that belongs to these weights."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in all_modules(model)):
            raise ValueError(
                f"{NAME}: ema_decay cannot be used with FullyShardedDataParallel (FSDP1), whose shards pass "
                "for plain tensors. Use fully_shard (FSDP2)"
            )
        with self.shown(False), contextlib.ExitStack() as undo:
            if state and not any(p.requires_grad for p in model.parameters()):
                # An EMA refuses a model that is frozen for inference. The state says what is averaged.
                first = next(p for p in model.parameters() if p.is_floating_point())
                undo.callback(first.requires_grad_().requires_grad_, False)
            ema = self.ema if state and self.ema and model is self.model else EMA(model, decay)
            if state:
                ema.load_state_dict(_without_unmasked(state, model))
            self.ema, self.model, ema.decay, self.is_due, self._notes = ema, model, decay, False, {}
            if not self._steps:
                self._note()

    def drop(self) -> None:
        self.show(False)
        self.ema, self.model, self.is_due, self._notes = None, None, False, {}

    def pairs(self, names: Iterable[str] | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """Each weight with its average, by name."""
        if not self.ema or self.model is None:
            return {}
        state, named = read_state(NAME, self.ema.state_dict())[0], weights.named_weights(self.model)
        averages = dict(zip(state.names or (), state.averages, strict=True))
        chosen = averages if names is None else filter(averages.__contains__, names)
        return {name: (named[name], averages[name]) for name in chosen if not named[name].is_meta}

    def _note(self, names: Iterable[str] | None = None) -> None:
        self._notes.update({name: _note_of(*pair) for name, pair in self.pairs(names).items()})

    @uninterrupted
    def settle(self) -> None:
        """Brings the averages up to date with the weights."""
        if not self.ema or self.are_shown:
            return
        if self.is_due:
            self.ema.update()
            self.is_due = False
        if self._steps and not self._notes:
            return
        # Between runs every weight is checked, and one that has been renamed is recognised by its average.
        by_average = {} if self._steps else {note.average: note for note in self._notes.values()}
        for name, (weight, average) in self.pairs(self._notes if self._steps else None).items():
            checksum, own = _checksum(average), self._notes.get(name)
            # Any other average is new, or the program's own work, as with `ema.load_state_dict`.
            if note := own if own and own.average == checksum else by_average.get(checksum):
                self._notes[name] = note
                # After `ema.copy_to()` or inside `ema.applied()`, the noted weight may yet come back.
                if _checksum(weight) in note.weight or weights.holds(weight, average):
                    continue
                weights.copy(NAME, [average], [weight])
            self._notes[name] = _note_of(weight, average)

    @uninterrupted
    def show(self, averages: bool) -> None:
        """Puts the averages into the model, or the trained weights back."""
        self.settle()
        if averages and self.ema and not self.are_shown:
            with contextlib.ExitStack() as block:
                block.enter_context(self.ema.applied(discard_writes=self._discard_writes))
                loaded: set[int] = set()
                block.callback(self._restart, loaded)
                block.callback((loads := Subscription()).cancel)
                loads.add_load_listener(patches.after_load, loaded.update)
                self._showing, self.are_shown = block.pop_all(), True
        elif self.are_shown and not averages:
            self.are_shown = False
            self._showing.close()

    def _restart(self, ids: set[int]) -> None:
        """The averages of these weights start again, unless the weights still hold them."""
        for weight, average in self.pairs().values() if ids else ():
            if id(weight) in ids and not weights.holds(weight, average):
                weights.copy(NAME, [average], [weight])

    @contextlib.contextmanager
    def shown(self, averages: bool) -> Iterator[None]:
        """`show`, for a block. Blocks can be nested."""
        before = self.are_shown
        try:
            self.show(averages)
            yield
        finally:
            if self.are_shown != before:
                self.show(before)

    def _before_load(self, module: nn.Module) -> None:
        loading = set(map(id, weights.named_weights(module).values()))
        named = {} if self.model is None else weights.named_weights(self.model)
        names = {name for name, weight in named.items() if id(weight) in loading}
        if not self.are_shown and (new := names - self._notes.keys()):
            if self.is_due:
                self.settle()
            self._note(new)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A block for a run."""
        self.settle()
        # Until the first update, code that initialises the weights in any way restarts the averages.
        if self.ema and self.ema.state_dict()["updates"]:
            self._notes = {}
        self._steps = steps = Subscription()
        try:
            uninterrupted(steps.add_load_listener)(patches.before_load, self._before_load)
            yield
        finally:
            steps.cancel()
            self._steps, self._followed = None, []
            self.show(False)
            self._note(self.pairs().keys() - self._notes.keys())

    def follow(self, optimizer: Any, needs_gradients: bool = False) -> None:
        """Until the run ends, each step of this optimizer that is not skipped makes an update due.

        A step without gradients counts as skipped if it `needs_gradients`, as PyTorch's optimizers and ours
        do. Another library's optimizer may have used them up during backward.
        """
        if (inner := unwrapped(optimizer)) is None or not self._steps or inner in self._followed:
            return
        self._followed.append(inner)
        needs_gradients |= type(inner).__module__.startswith(("torch.", "stepkit."))
        after = functools.partial(self._after_step, needs_gradients)
        self._steps.add_updates(inner, lambda update: self.before_step(update.optimizer), after)

    def before_step(self, optimizer: Any) -> None:
        if self._notes:
            self.settle()
            self._notes = {}
        self._had_gradients = any(p.grad is not None for p in parameters_of(optimizer))
        self._only_creates_state = only_creates_state(optimizer)

    def _after_step(self, needs_gradients: bool, optimizer: Any) -> None:
        """A loss scaler does not call a plain optimizer after an overflow, but gives a fused one a flag."""
        self._notes = {}
        overflowed = bool(sharding.local(getattr(optimizer, "found_inf", None)))
        is_idle = self._only_creates_state or (needs_gradients and not self._had_gradients)
        self.is_due |= not (overflowed or is_idle or getattr(optimizer, "skipped", None) is True)

    def guard_modes(self, optimizer: Any) -> None:
        """A schedule-free optimizer's `train` and `eval` rewrite the weights, which must be the real ones."""
        for each in (optimizer, getattr(optimizer, "optimizer", None)):
            for name in ("train", "eval"):
                if callable(getattr(type(each), name, None)):
                    surround(each, name, self._switch_mode)

    def _switch_mode(self, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.shown(False):
            result = switch(*args, **kwargs)
            if self._notes:
                self._note(list(self._notes))
            return result

    def state(self) -> dict[str, Any]:
        """The EMA's state. Every rank must call this. Any number of ranks can resume from the result."""
        assert self.ema
        self.settle()
        state = self.ema.state_dict()
        averages = list(map(_whole, state["averages"]))  # asking for this key gives the state a file's layout
        return {**state, "averages": averages}

    def trained_weights(self) -> dict[str, Tensor]:
        """Whole copies of the weights that have averages. Every rank must call this."""
        with self.shown(False):
            return {name: _whole(weight) for name, (weight, _) in self.pairs().items()}
