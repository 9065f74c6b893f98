"""A callback for Lightning's `Trainer`."""

import contextlib
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..torch import clip_grad_norm_
from ..torch._compat import private, sharding
from ..torch._gradients.parameters import parameters_of, unwrapped
from ..torch._gradients.weights import named_weights
from ._averages import NAME, Averages
from ._callback import CallbackBase
from ._methods import calling_method, inside, surround

__all__ = ["StepkitCallback"]
_TRAINED_KEY = "stepkit_trained_weights"


class StepkitCallback(CallbackBase, Callback):
    """Gives a `Trainer` a memory budget, stepkit's clipping, an EMA of the weights and a layer profiler.

    `max_norm` takes the place of `gradient_clip_val`. Validation, testing and prediction use the averages,
    and checkpoints have them. The results are in `ema`, `profiler` and `report`.
    """

    # Lightning's finders remove all callbacks for their trials, and catch exceptions without telling any.
    # So the loops of the one Trainer are wrapped, from `setup` to `teardown`.

    _module: LightningModule | None = None
    _wrappers: contextlib.ExitStack | None = None
    _is_fitting = _is_trial = False
    _norm: Any = None
    _updates = 0

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if self._is_fitting:  # a hook has called the Trainer again
            return
        self._unwrap()
        if self.ema_decay is not None and getattr(trainer.strategy, "zero_stage_3", False):
            raise ValueError(
                f"{NAME}: ema_decay cannot be used with DeepSpeed's stage 3, which hides weights"
            )
        # As the last callback, it swaps in the averages and clips after the hooks of all the others.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is self)
        # A module's `configure_callbacks` makes a new callback for each call of the Trainer.
        if self.ema_decay is not None and not self._averages.ema:
            earlier = getattr(trainer, "stepkit_averages", self._averages)
            self._averages = earlier if earlier.model is pl_module else self._averages
        self._module, trainer.stepkit_averages = pl_module, self._averages
        if self.ema_decay is not None:  # this wrapper stays, since a program saves after the training too
            surround(trainer, "save_checkpoint", _save_checkpoint, trainer)
        for _, average in self._averages.pairs().values() if _spawns(trainer) else ():
            average.data = average.clone()  # spawned ranks are given one shared tensor
        self._wrappers = contextlib.ExitStack()
        wrap = functools.partial(surround, undo=self._wrappers)
        epochs = trainer.fit_loop.epoch_loop
        wrap(trainer.fit_loop, "run", self._fit, trainer)
        wrap(trainer.fit_loop, "on_run_end", self._end_run)
        for loop in (epochs.automatic_optimization, epochs.manual_optimization):
            wrap(loop, "run", self._train_batch, trainer)
        wrap(trainer.strategy, "validation_step", inside, self._validation_step)
        for loop in (epochs.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            wrap(loop, "run", self._evaluate, trainer)
            wrap(
                loop, "_on_predict_end" if loop is trainer.predict_loop else "_on_evaluation_end", self._hide
            )

    def _unwrap(self) -> None:
        if self._wrappers and not self._is_fitting:
            self._wrappers.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._unwrap()

    def teardown(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self._unwrap()
        if stage == "fit" and self._averages.model is pl_module and _spawns(trainer):
            surround(trainer.strategy.launcher, "get_extra_results", self._send, self._averages.state())

    def _send(self, state: dict[str, Any], collect: Any, trainer: Trainer) -> dict[str, Any]:
        """The averages go through a file, as the weights do: the parent reads its queue after we exit."""
        with tempfile.NamedTemporaryFile(prefix="stepkit-", delete=False) as file:
            torch.save(state, file)
        return {**collect(trainer), "stepkit": _Parcel(file.name)}

    def state_dict(self) -> dict[str, Any]:
        if self.ema_decay is None:
            return {}
        return {"ema": self._averages.state() if self.ema and self._averages.model is self._module else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.ema_decay is None or not (state_dict.get("ema") or self._is_fitting):
            self._averages.drop()
        elif self._module is None:
            raise RuntimeError(f"{NAME}.load_state_dict: there is no model yet; give the Trainer a ckpt_path")
        else:
            self._averages.start(self._module, self.ema_decay, state_dict.get("ema"))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self.ema_decay is not None and not checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict({})
            warnings.warn(
                f"{NAME}: {trainer.ckpt_path} has no averages, so they start at its weights", stacklevel=2
            )

    def _fit(self, trainer: Any, run: Callable[[], None]) -> None:
        """A finder's trial is a run like any other, with the same budget, averages and clipping."""
        callbacks, is_nested = trainer.callbacks, self._is_fitting
        is_trial = self not in callbacks
        try:
            self._is_fitting, self._is_trial = True, is_trial
            trainer.callbacks = [*callbacks, self] if is_trial else callbacks
            self._begin(trainer)
            run()
        finally:
            self._is_fitting, self._is_trial = is_nested, False
            trainer.callbacks = callbacks if is_trial else trainer.callbacks
            self._begin(trainer) if is_nested else self._run.close()

    def _begin(self, trainer: Any) -> None:
        self._run.close()
        module = trainer.lightning_module
        if self.ema_decay is None:
            self._averages.drop()
        elif self._averages.model is not module:
            self._averages.start(module, self.ema_decay)
        self._begin_run(module, trainer.model or module, trainer.optimizers)
        self._guard_modes(trainer)
        self._updates, self._norm = trainer.global_step, None
        if self.max_norm is not None:
            self._run.callback(setattr, trainer, "gradient_clip_val", trainer.gradient_clip_val)
            trainer.gradient_clip_val = None

    def _end_run(self, announce: Callable[[], None]) -> None:
        if self._is_trial:
            self._raise_if_over_budget()
        self._run.close()
        announce()

    def _guard_modes(self, trainer: Any) -> None:
        if self._averages.ema and trainer.optimizers:
            wrappers = trainer.lightning_module.optimizers()
            for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
                self._averages.guard_modes(wrapper)
                self._averages.guard_modes(unwrapped(wrapper))

    def _train_batch(self, trainer: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A callback may replace the optimizers at any time.
        for optimizer in trainer.optimizers:
            self._averages.follow(optimizer, trainer.lightning_module.automatic_optimization)
        with self._training_step():
            result = run(*args, **kwargs)
        self._averages.settle()
        return result

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        # The optimizer's own hook runs before the closure, which makes the gradients.
        self._averages.before_step(optimizer)
        self._averages.is_due |= unwrapped(optimizer) is None  # it runs no hooks
        if self.max_norm is None:
            return
        parameters = parameters_of(optimizer)
        # Under 16-mixed precision, Lightning leaves the unscaling to an optimizer that can do it.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler and private.unscales_by_itself(optimizer) and any(p.grad is not None for p in parameters):
            scaler.unscale_(optimizer)
        self._norm = sharding.local(clip_grad_norm_(parameters, self.max_norm))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        before, self._updates = self._updates, trainer.global_step
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and every and self._updates // every > before // every:
            norm = {} if self._norm is None else {"stepkit/grad_norm": float(self._norm)}
            for logger in trainer.loggers if (metrics := norm | self._memory_metrics()) else ():
                logger.log_metrics(metrics, self._updates - 1)

    def _evaluate(self, trainer: Trainer, run: Callable[[], Any]) -> Any:
        self._guard_modes(trainer)
        with self._validation(shows_averages=False):
            return run()

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._averages.show(True)

    on_test_start = on_predict_start = on_validation_start

    def _hide(self, announce_end: Callable[[], None]) -> None:
        self._averages.show(False)
        announce_end()


def _save_checkpoint(
    trainer: Any, save: Any, filepath: Any, weights_only: Any = False, *args: Any, **kwargs: Any
) -> Any:
    """Lightning tells no callback of a checkpoint before it has taken the weights."""
    averages: Averages = trainer.stepkit_averages
    with averages.shown(False), contextlib.ExitStack() as undo:
        if weights_only and averages.model is trainer.lightning_module:
            surround(trainer.strategy, "lightning_module_state_dict", _averaged, averages, undo=undo)
            surround(trainer.strategy, "save_checkpoint", _write_with, averages.trained_weights(), undo=undo)
        return save(filepath, weights_only, *args, **kwargs)


def _averaged(averages: Averages, take: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """It does not write to the weights, because a backward pass may be waiting for them."""
    assert averages.ema
    state = take()
    keys = {private.without_wrappers(key): key for key in state}
    for name, value in averages.ema.model_state_dict().items():
        key = keys.get(private.without_wrappers(name), "")
        # Every rank takes part in gathering a tensor, though only one may be saving it.
        if isinstance(value, torch.Tensor):
            value = sharding.laid_out_like(value, state.get(key))
            if key:
                state[key] = value.to(state[key].device)
    return state


def _write_with(trained: dict[str, Any], write: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    return write({**checkpoint, _TRAINED_KEY: trained}, *args, **kwargs)


def _spawns(trainer: Trainer) -> bool:
    """Whether the ranks are children of the program, as with `ddp_spawn` and `ddp_fork`."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


class _Parcel:
    """No hook runs in the parent of spawned ranks, so this does its work there by being unpickled."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_parcel, (self._path,)


def _open_parcel(path: str) -> None:
    try:
        state = torch.load(path, weights_only=True)
    finally:
        os.remove(path)
    twin = getattr(sys.modules.get("pytorch_lightning"), "Trainer", Trainer)  # Lightning's other package
    trainer = calling_method((Trainer, twin))["self"]
    ours = (each for each in trainer.callbacks if isinstance(each, StepkitCallback))
    callback = next(ours, None) or StepkitCallback(ema_decay=state["decay"])

    @contextlib.contextmanager
    def after_the_weights() -> Iterator[None]:
        with undo:
            yield
        # Layers that `configure_model` made exist only in the children. Lightning drops their weights too.
        if state["positions"].keys() <= named_weights(module := trainer.lightning_module).keys():
            callback.setup(trainer, module, "receive")
            callback.load_state_dict({"ema": state})
            callback.teardown(trainer, module, "receive")

    undo = contextlib.ExitStack()
    surround(trainer.strategy.launcher, "update_main_process_results", inside, after_the_weights, undo=undo)
