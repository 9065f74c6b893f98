"""An exponential moving average of a model's weights."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._frameworks.torch import inference_mode
from ..._interrupts import block
from .._compat import patches, private, sharding
from .._compat.events import Subscription
from .._compat.pruning import watch_pruning
from . import weights
from .ema_applied import Shown, put_back, replace_views
from .ema_state import EMAState, checked_decay, read_state, require_loadable, require_matching
from .parameters import WIDER, Parameters, distinct, parameters_of

_living: "weakref.WeakSet[EMA]" = weakref.WeakSet()


class EMA:
    """Keeps `average = decay * average + (1 - decay) * weight` for each trainable parameter.

    Given a module, it follows the parameters by name, through replacement, sharding and unfreezing. Given
    tensors, it keeps those. With `warmup`, the decay is at most (1 + n) / (10 + n) after n updates.

    Averages start at the weights. They are float32 for half-precision weights, and live on `device`, by
    default their parameter's. Buffers, such as batch-norm statistics, are not averaged.
    """

    # An older pickle has none of these.
    _model: nn.Module | None = None
    _names: list[str] | None = None
    _device: torch.device | None = None
    _warmup = False
    _updates: int | Tensor = 0  # a tensor once an optimizer has counted, since only a GPU knows if it skipped
    _is_new = False  # until it is updated or loaded, or its weights take a step on several ranks
    _backups: tuple[tuple[Tensor, Tensor], ...] = ()  # each weight and its copy in `applied`; not pickled
    # These last only until the next update, and are not pickled.
    _round: tuple[set[int], Tensor] | None = None  # see `_fused_update`
    _shared_weights: Mapping[int, Tensor] = {}  # see `offer_shared_weights`

    def __init__(
        self, parameters: Parameters, decay: float = 0.999, *, device: Any = None, warmup: bool = False
    ) -> None:
        self.decay = checked_decay("EMA", decay)
        if warmup not in (True, False):
            raise TypeError(f"EMA: warmup is {warmup!r}; expected True or False")
        self._warmup, self._times_applied = bool(warmup), 0
        self._device = None if device is None else torch.device(device)
        self._parameters: list[Tensor] = []
        self._averages: list[Tensor] = []
        if isinstance(parameters, nn.Module):
            self._model, self._names = parameters, []
            self._follow()
        else:
            tensors = sharding.originals(distinct("EMA", parameters))
            self._is_averaged = [p.requires_grad for p in tensors]
            self._parameters = [p for p in tensors if p.requires_grad]
            self._averages = list(map(self._new_average, self._parameters))
        if not self._parameters:
            count = len(self._is_averaged)
            raise ValueError(f"EMA: none of the {count} parameters requires a gradient; expected some")
        self._is_new = True
        _living.add(self)
        if sharding.is_distributed() and torch.distributed.get_world_size() > 1:
            _restart_before_first_steps()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backups": (), "_round": None, "_shared_weights": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _living.add(self)

    def _new_average(self, parameter: Tensor) -> Tensor:
        with inference_mode(False):
            dtype = WIDER.get(parameter.dtype, parameter.dtype)
            return parameter.detach().to(device=self._device, dtype=dtype, copy=True)

    def _carried_over(self, name: str, average: Tensor, old: Tensor, parameter: Tensor) -> Tensor:
        """The average of `old`, sharded and placed as the parameter now is."""
        is_plain = parameter is old and type(parameter) is nn.Parameter and type(average) is Tensor
        if (
            is_plain
            and average.shape == parameter.shape
            and average.dtype is WIDER.get(parameter.dtype, parameter.dtype)
            and average.device == parameter.device
        ):
            return average
        if parameter.shape != average.shape and (parameter is not old or not sharding.is_put_away(parameter)):
            warnings.warn(f"EMA: {name} has another shape now, so its average starts again", stacklevel=2)
            return self._new_average(parameter)
        if parameter.is_meta or average.is_meta:
            return average if parameter.is_meta else self._new_average(parameter)
        device = average.device if self._device else parameter.device
        dtype = torch.promote_types(average.dtype, parameter.dtype)
        return sharding.laid_out_like(average, parameter).to(device, dtype)

    def _follow(self) -> None:
        """A parameter that has only been renamed keeps its average too. A frozen one stays averaged."""
        if self._model is None or self._names is None:
            return
        named = weights.named_weights(self._model)
        present = set(map(id, named.values()))
        known = {
            id(p) if id(p) in present else name: (average, p)
            for name, p, average in zip(self._names, self._parameters, self._averages, strict=True)
        }
        averages = {}
        with inference_mode(False):
            for name, p in named.items():
                if before := known.get(id(p)) or known.get(name):
                    averages[name] = self._carried_over(name, *before, p)
                elif p.requires_grad:
                    averages[name] = self._new_average(p)
        self._keep(named, averages)

    def _keep(self, named: dict[str, Tensor], averages: dict[str, Tensor]) -> None:
        # In one step, so that Ctrl-C cannot leave the lists out of line.
        vars(self).update(
            _names=list(averages),
            _parameters=[named[name] for name in averages],
            _averages=list(averages.values()),
            _is_averaged=[name in averages for name in named],
        )

    def _by_id(self) -> dict[int, Tensor]:
        """The averages, by their parameter's id."""
        return dict(zip(map(id, self._parameters), self._averages, strict=True))

    def _restart(self, ids: set[int]) -> bool:
        """If it has any of these parameters, sets each average that nothing has written to its weight."""
        if self._times_applied:
            return False
        self._follow()
        if ids.isdisjoint(map(id, self._parameters)):
            return False
        shards = zip(map(sharding.local, self._averages), map(sharding.local, self._parameters), strict=True)
        # A write through `data` does not count, so the average can start again once more.
        pairs = [(average.data, p) for average, p in shards if not private.version_of(average)]
        weights.copy("EMA", [average for average, _ in pairs], [p for _, p in pairs])
        return True

    def _prepare_update(self, caller: str, decay: float | None) -> float:
        if self._times_applied:
            raise RuntimeError(
                f"{caller}: the model holds the averages; call this outside `with ema.applied()`"
            )
        decay = checked_decay(caller, self.decay if decay is None else decay)
        self._follow()
        self._is_new = False
        return decay

    def update(self, decay: float | None = None) -> None:
        """Move the averages towards the weights. A `decay` given here is for this update only."""
        caller = "EMA.update"
        decay = self._prepare_update(caller, decay)
        if self._warmup:
            decay = min(decay, (1 + (count := int(self._updates))) / (10 + count))
        sources = self._parameters
        if shared := self._shared_weights:
            sources = [shared.get(id(p), p) for p in sources]
        weights.lerp(caller, self._averages, sources, 1 - decay)
        self._updates += 1
        self._round, self._shared_weights = None, {}

    @contextlib.contextmanager
    def _fused_update(
        self, caller: str, goes_ahead: Tensor, own: Iterable[Tensor], others: list[Tensor], steps: int
    ) -> Iterator[tuple[dict[int, Tensor], Tensor]]:
        """An update for `steps` of an AdamW. It gives the averages by their parameter's id, and 1 - decay.

        The block takes out the averages that it moves, and the rest are moved at its end.

        The optimizer has the parameters `own`, and others that share this EMA have `others`. Each moves the
        averages of its own. Their steps count as one update, a *round*, until a parameter has a second turn.
        The first step of a round also moves the averages that no optimizer trains.
        """
        most = self._prepare_update(caller, None)
        count = self._updates
        if not isinstance(count, Tensor) or count.device != goes_ahead.device:
            count = self._updates = torch.full_like(goes_ahead, int(count), dtype=torch.float64)
        averages, own_ids = self._by_id(), set(map(id, own))
        if self._round and self._round[0].isdisjoint(own_ids):
            stepped, before = self._round[0] | own_ids, self._round[1].to(count.device)
            averages = {key: averages[key] for key in own_ids & averages.keys()}
        else:
            stepped, before = own_ids, count.clone()
            for key in {id(p) for p in others if p.requires_grad} - own_ids:
                averages.pop(key, None)
        if self._warmup:
            counts = before if steps == 1 else before + torch.arange(steps, device=count.device)
            decay = ((1 + counts) / (10 + counts)).clamp(max=most).prod()
        else:
            decay = torch.full_like(count, most**steps)
        weight = (1 - decay) * goes_ahead
        yield averages, weight
        for parameter in self._parameters if averages else ():
            if (average := sharding.local(averages.get(id(parameter)))) is not None:
                average.lerp_(sharding.local(parameter).to(average), weight.to(average))
        if stepped is own_ids:
            count.add_(goes_ahead, alpha=steps)
        else:
            count.clamp_(min=before.add(goes_ahead, alpha=steps))
        self._round = stepped, before

    def _targets_in(self, caller: str, parameters: Parameters) -> list[Tensor]:
        if isinstance(parameters, nn.Module) and self._names:
            named = weights.named_weights(parameters)
            if all(name in named for name in self._names):
                return [named[name] for name in self._names]
        targets = sharding.originals(distinct(caller, parameters))
        # By position, because a copy that is kept for evaluation is usually frozen throughout.
        if len(targets) == len(self._is_averaged):
            return [p for p, averaged in zip(targets, self._is_averaged, strict=True) if averaged]
        return targets if len(targets) == len(self._averages) else [p for p in targets if p.requires_grad]

    def copy_to(self, parameters: Parameters | None = None) -> None:
        """Copy the averages into a model of the same shape, or by default into the averaged model itself."""
        caller = "EMA.copy_to"
        self._follow()
        targets = self._parameters if parameters is None else self._targets_in(caller, parameters)
        require_matching(caller, "parameters", targets, self._averages)
        weights.write_weights(caller, targets, self._averages)
        # An export outlasts any `applied` block that it is made in.
        written = dict(zip(map(id, targets), self._averages, strict=True))
        for weight, backup in self._backups:
            if id(weight) in written:
                weights.copy(caller, [backup], [written[id(weight)]])

    @block
    def applied(self, *, discard_writes: bool = False) -> Iterator[None]:
        """Put the averages into the model for a `with` block, and the weights back exactly afterwards.

        A `state_dict` that is taken inside has copies of the averages, and so keeps them after the block.
        Weights that `load_state_dict` changes inside stay. Any other write to a weight is undone, since it
        may have been computed from the average, and the block then raises unless `discard_writes` is set.
        """
        caller = "EMA.applied"
        self._follow()
        parameters, averages, patched = self._parameters, self._averages, Subscription()
        names = self._names or [f"parameters[{index}]" for index in range(len(parameters))]
        with inference_mode(False):
            pairs = zip(parameters, averages, strict=True)
            backup = [torch.empty_like(p, device=average.device) for p, average in pairs]
        weights.copy(caller, backup, parameters)
        shown = list(map(Shown, names, parameters, backup, averages, map(private.version_of, averages)))
        loaded: set[int] = set()
        mask_again = watch_pruning(self._model)
        self._times_applied += 1
        outer = self._backups
        try:
            self._backups = (*outer, *zip(parameters, backup, strict=True))
            patched.add_state_dict_editor(lambda state: replace_views(state, parameters))
            patched.add_load_listener(patches.after_load, loaded.update)
            weights.write_weights(caller, parameters, averages)
            yield
        finally:
            self._times_applied -= 1
            self._backups = outer
            patched.cancel()
            written = put_back(caller, self._model, shown, loaded)
            mask_again()
        if written and not discard_writes:
            raise RuntimeError(
                f"{caller}: {written[0]} was written while the model held the averages. The write has been "
                "undone, and the trained weights are back. Write outside the block or the evaluation, or use "
                "load_state_dict. If the write is meant to be temporary, pass discard_writes=True to "
                "applied() or to the callback"
            )

    def model_state_dict(self) -> dict[str, Any]:
        """The model's `state_dict`, with copies of the averages in place of the weights."""
        if self._model is None:
            raise TypeError("EMA.model_state_dict: this EMA was given tensors; expected one given a module")
        self._follow()
        state = None
        with contextlib.suppress(TypeError):  # an override may take no arguments
            state = self._model.state_dict(keep_vars=True)
        if state is None or not set(map(id, state.values())).issuperset(map(id, self._parameters)):
            with self.applied(discard_writes=True):  # the state does not show which values are the weights
                return self._model.state_dict()
        pairs = zip(self._parameters, self._averages, strict=True)
        copies = {id(p): average.to(p.dtype, copy=True) for p, average in pairs}
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = copies.get(id(value), value.detach())
        return state

    def state_dict(self) -> dict[str, Any]:
        """The settings and the averages. As in PyTorch, the tensors are the live ones, not copies."""
        self._follow()
        names = self._names and list(self._names)
        return EMAState(self.decay, self._warmup, int(self._updates), names, list(self._averages)).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the settings and averages from `state_dict()`'s result. A refused state changes nothing.

        Averages are matched by name if the model has all of the state's names, and otherwise by position.
        """
        caller = "EMA.load_state_dict"
        saved, left_out = read_state(caller, state)
        self._follow()
        named = {} if self._model is None else weights.named_weights(self._model)
        found = [name for name in saved.names or () if name in named]
        is_by_name = found == saved.names
        parameters = [named[name] for name in found] if is_by_name else self._parameters
        require_matching(caller, "averages", saved.averages, parameters)
        require_loadable(caller, saved.averages, parameters)
        if lost := [name for name in left_out if name in named]:
            warnings.warn(
                f"{caller}: the checkpoint's average of {lost[0]} was not loaded, because that parameter is "
                "frozen here. Unfreeze what the saved run had unfrozen before loading",
                stacklevel=2,
            )
        elif found and not is_by_name:
            message = f"{caller}: the model has only some of the state's names, so it is matched by position"
            warnings.warn(message, stacklevel=2)
        own = {} if self._times_applied else self._by_id()  # `applied` still needs the old averages
        averages = [own[id(p)] if id(p) in own else self._new_average(p) for p in parameters]
        # A loaded DTensor has the process groups of the run that saved it, so only its shard is used.
        pairs = zip(saved.averages, averages, strict=True)
        values = [
            sharding.with_shard(a, sharding.local(s)) if sharding.is_dtensor(s) else s for s, a in pairs
        ]
        weights.copy(caller, averages, values)
        if is_by_name:
            self._keep(named, dict(zip(found, averages, strict=True)))
        self._averages = averages
        self.decay, self._warmup, self._updates = saved.decay, saved.warmup, saved.updates
        self._is_new, self._round = False, None


def tensors_kept_for(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's part of the averages and the backups of every EMA that has any of these weights."""
    ids = set(map(id, parameters))
    kept = [(ema._by_id(), [backup for _, backup in ema._backups]) for ema in _living]
    return [sharding.local(t) for own, backups in kept if ids & own.keys() for t in (*own.values(), *backups)]


def restart_new_averages(parameters: Iterable[Tensor], *, for_good: bool = False) -> None:
    """Each EMA of these weights that is still new starts again, since they may have become rank 0's."""
    if new := [ema for ema in _living if ema._is_new]:
        ids = set(map(id, parameters))
        for ema in new:
            if ema._restart(ids) and for_good:
                ema._is_new = False


@functools.cache
def _restart_before_first_steps() -> None:
    """DDP and FSDP overwrite the weights with rank 0's, and no hook tells an EMA that was made earlier."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            restart_new_averages(parameters_of(optimizer), for_good=True)

    register_optimizer_step_pre_hook(before_step)


def offer_shared_weights(parameters: list[Tensor], shared: Mapping[int, Tensor]) -> None:
    """While ranks train alone, the next `update` averages the weights that they share, given by index."""
    for ema in _living:
        offered = {id(p): shared.get(index, p) for index, p in enumerate(parameters)}
        if not offered.keys().isdisjoint(ema._by_id()):
            ema._shared_weights = {**ema._shared_weights, **offered}
