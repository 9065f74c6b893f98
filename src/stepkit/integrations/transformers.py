"""A callback for Hugging Face's `Trainer`."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..torch import clip_grad_norm_
from ..torch._compat import sharding
from ..torch._gradients import weights
from ..torch._gradients.parameters import unwrapped
from ._averages import NAME
from ._callback import CallbackBase
from ._methods import calling_method, inside, surround

__all__ = ["StepkitCallback"]
_EMA_FILE, _TRAINED_FILE = "stepkit_ema.pt", "stepkit_trained_weights.pt"
# A callback that is added to a finished Trainer is first called inside the training loop, too late to wrap
# it. So these parts of the loop are wrapped as well, to see their exceptions. No release has all of them.
_PARTS_OF_THE_LOOP = "get_batch_samples", "_maybe_log_save_evaluate", "_run_epoch", "_finalize_training"


class StepkitCallback(CallbackBase, TrainerCallback):
    """Gives a `Trainer` a memory budget, stepkit's clipping, an EMA of the weights and a layer profiler.

    `max_norm` takes the place of `max_grad_norm`. `evaluate` and `predict` use the averages, also after the
    training, and checkpoints have them. The results are in `ema`, `profiler` and `report`.
    """

    # Trainer has no event for an exception or before an evaluation, and clips or measures the gradients
    # whatever a callback does. So some methods of the one Trainer are wrapped.

    _depth = 0  # of the wrapped methods that are running
    _is_starting = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach(calling_method(Trainer)["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.close()
        caller = calling_method(Trainer, "resume_from_checkpoint")
        trainer = caller["self"]
        if trainer.is_deepspeed_enabled:
            raise ValueError(f"{NAME} cannot be used with DeepSpeed, which owns the gradients and the update")
        self._attach(trainer)
        self._averages.drop()
        self._load(trainer, caller["resume_from_checkpoint"])
        if self.ema_decay is not None:
            self._averages.guard_modes(unwrapped(trainer.optimizer))
        # The run begins with the next event, where the failure of any other callback can be seen.
        self._is_starting = True

    def _attach(self, trainer: Any) -> None:
        """These wrappers stay, since a program evaluates and saves after the training too."""
        evaluating = functools.partial(inside, self._validation)
        for owner, name, around in (
            (trainer, "_inner_training_loop", _call),
            (trainer, "evaluate", evaluating),
            (trainer, "predict", evaluating),
            (trainer, "save_model", functools.partial(self._save_model, trainer)),
            (trainer, "_save_checkpoint", self._with_trained_weights),
            (trainer, "_load_best_model", functools.partial(self._load_best_model, trainer)),
            (trainer.callback_handler, "call_event", functools.partial(self._call_event, trainer)),
        ):
            surround(owner, name, self._guarded, trainer, around)

    def _guarded(self, trainer: Any, around: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An exception ends the run only if it leaves the outermost wrapper, since a hook may catch it."""
        if self not in trainer.callback_handler.callbacks:
            return method(*args, **kwargs)
        depth = self._depth
        try:
            self._depth += 1
            return around(method, *args, **kwargs)
        except BaseException:
            if not depth:
                self._run.close()
            raise
        finally:
            self._depth = depth

    def _call_event(self, trainer: Any, call: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        """What is done here comes before every callback's hook, in whichever order they are listed."""
        if event == "on_epoch_begin" and self._is_starting:
            self._is_starting = False
            self._begin(trainer)
        elif event == "on_step_begin" and _hides_updates(trainer):
            self._averages.before_step(trainer.optimizer)
        elif event == "on_pre_optimizer_step" and not _hides_updates(trainer):
            self._averages.follow(trainer.optimizer)
        elif event == "on_optimizer_step":
            if _hides_updates(trainer):
                self._averages.is_due = not getattr(trainer.optimizer, "step_was_skipped", False)
            self._averages.settle()
        elif event in ("on_evaluate", "on_predict"):
            return self._with_trained_weights(call, event, *args, **kwargs)
        elif event == "on_train_end":
            if trainer.args.auto_find_batch_size:
                self._raise_if_over_budget()
            self._run.close()
        return call(event, *args, **kwargs)

    def _begin(self, trainer: Any) -> None:
        def wrap(owner: Any, name: str, around: Callable[..., Any] = _call, *first: Any) -> None:
            surround(owner, name, self._guarded, trainer, functools.partial(around, *first), undo=self._run)

        self._begin_run(trainer.model, trainer.model_wrapped, [trainer.optimizer])
        wrap(trainer, "training_step", inside, self._training_step)
        wrap(trainer, "prediction_step", inside, self._validation_step)
        wrap(trainer, "log", self._log)
        wrap(trainer.optimizer, "step")
        for name in filter(functools.partial(hasattr, trainer), _PARTS_OF_THE_LOOP):
            wrap(trainer, name)
        if trainer.args.auto_find_batch_size:
            wrap(trainer, "_evaluate", self._evaluate_if_within_budget)
        if self.max_norm is not None:
            self._run.callback(setattr, trainer.args, "max_grad_norm", trainer.args.max_grad_norm)
            trainer.args.max_grad_norm = self.max_norm
            wrap(trainer.accelerator, "clip_grad_norm_", self._clip, trainer.accelerator)

    def _evaluate_if_within_budget(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trainer does not try a smaller batch for an error that is raised in an evaluation."""
        self._raise_if_over_budget()
        return evaluate(*args, **kwargs)

    def _clip(
        self, accelerator: Any, theirs: Any, parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        if sharding.has_fsdp1_shards(parameters := list(parameters)):
            return theirs(parameters, max_norm, norm_type)
        accelerator.unscale_gradients()
        return sharding.local(clip_grad_norm_(parameters, max_norm, norm_type))

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._memory_metrics())
        log(logs, *args, **kwargs)

    def _with_trained_weights(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._averages.shown(False):
            return method(*args, **kwargs)

    def _save_model(
        self, trainer: Any, save: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A checkpoint of only the model is for inference, so there the averages are the model's weights."""
        folder = Path(output_dir or trainer.args.output_dir)
        is_export = trainer.args.save_only_model and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-")
        files = {}
        with self._averages.shown(False):
            if self._averages.model is trainer.model:
                files[_EMA_FILE] = self._averages.state()
                if is_export:
                    files[_TRAINED_FILE] = self._averages.trained_weights()
            if trainer.args.should_save:
                # A resumed run would take any trained weights that an earlier save left in this folder.
                (folder / _TRAINED_FILE).unlink(missing_ok=True)
                for name, content in files.items():
                    folder.mkdir(parents=True, exist_ok=True)
                    torch.save(content, folder / name)
            with self._averages.shown(_TRAINED_FILE in files):
                return save(output_dir, *args, **kwargs)

    def _load_best_model(self, trainer: Any, load: Callable[[], None]) -> None:
        load()
        self._load(trainer, trainer.state.best_model_checkpoint)

    def _load(self, trainer: Any, checkpoint: str | None) -> None:
        """Starts the averages, after Trainer has loaded the checkpoint's model, if there is one."""
        if checkpoint and (path := Path(checkpoint, _TRAINED_FILE)).exists():
            trained, named = torch.load(path, "cpu", weights_only=True), weights.named_weights(trainer.model)
            weights.write_weights(NAME, [named[name] for name in trained], list(trained.values()))
        if self.ema_decay is None:
            return
        state = None
        if checkpoint and (path := Path(checkpoint, _EMA_FILE)).exists():
            state = torch.load(path, "cpu", weights_only=True)
        elif checkpoint:
            warnings.warn(f"{NAME}: there is no {path}, so the averages start at the weights", stacklevel=2)
        self._averages.start(trainer.model, self.ema_decay, state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.profiler and getattr(kwargs["optimizer"], "step_was_skipped", False):
            self.profiler.step()


def _hides_updates(trainer: Any) -> bool:
    """Whether the weights are updated during backward, or by an optimizer that runs no step hooks."""
    name = trainer.args.optim
    return "lomo" in name or "layerwise" in name or unwrapped(trainer.optimizer) is None


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)
