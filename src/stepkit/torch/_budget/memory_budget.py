"""The two public ways to make a budget."""

from typing import Any

from ..._devices import CPU
from ..._memory import use_virtual_memory
from ...swap._sizes import Size
from ...swap._swapping import Directory
from .budget import Budget, ModelOrModels
from .memory import TorchMemory


def checked_exact(caller: str, exact: object) -> bool | None:
    if exact not in (None, True, False):
        raise TypeError(f"{caller}: exact is {exact!r}; expected None, True or False")
    return None if exact is None else bool(exact)


class MemoryBudget(Budget):
    """Keeps all of PyTorch's tensors on a device within `budget`.

    Put `with budget:` around forward and backward, or around a whole update. Weights, gradients, optimizer
    state, saved tensors and temporaries all count. Each saved tensor is kept, swapped or recomputed,
    whichever the plan finds quickest. On a GPU tensors are swapped to pinned host memory. On the CPU they go
    to a file in `spill_dir`, and the budget calls `use_virtual_memory()`. Tensors made before that call count
    once the budget has seen them.

    With `model`, its weights and gradients move too, and with `optimizer` its state. Each may be a list.
    These tensors stay readable and writable throughout. With `device="cuda"`, a model on the CPU becomes a
    GPU model at once, without ever being on the GPU whole.

    A linear layer whose result is too large, such as a language model's logits, runs in chunks of rows with
    all that follows it. That changes the last bits, so by default it is done only where the step would be
    refused, with a warning. With `exact=True` it is never done, and with `exact=False` wherever it is
    quicker. Every other step has the plain run's bits.

    With `recompute=False` nothing is computed twice. With `swap=False` plans move nothing, though a step
    that has no plan yet still may. `max_prefetch_bytes` caps what is fetched ahead of its use, and
    `host_budget` the copies on the host.

    A step that cannot fit raises `BudgetError`, at the latest when the next step starts. A first or new kind
    of step that could fit may still exceed the budget by what one call allocates, which the report's
    `overshoot_bytes` gives.
    """

    def __init__(
        self,
        budget: Size,
        model: ModelOrModels | None = None,
        optimizer: Any = None,
        *,
        device: Any = None,
        exact: bool | None = None,
        recompute: bool = True,
        swap: bool = True,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        for name, flag in (("recompute", recompute), ("swap", swap)):
            if flag not in (True, False):
                raise TypeError(f"{type(self).__name__}: {name} is {flag!r}; expected True or False")
        super().__init__(budget, max_prefetch_bytes, host_budget, spill_dir)
        self._exact = checked_exact(self._name, exact)
        self._may_recompute, self._may_swap = bool(recompute), bool(swap)
        self._manage(model, optimizer, device)
        if self._choose_device() == CPU:
            use_virtual_memory()

    def _memory_on(self, index: int) -> TorchMemory:
        if index == CPU:
            use_virtual_memory()
        return super()._memory_on(index)


class SwapScheduler(Budget):
    """A `MemoryBudget` that only swaps, and that on the CPU counts only the tensors which it can swap.

    Those are the saved tensors, and what `model` and `optimizer` add. On a GPU the budget covers all of
    `torch.cuda.memory_allocated()`.
    """

    _counts_cpu_tensors = False

    def __init__(
        self,
        budget: Size,
        model: ModelOrModels | None = None,
        optimizer: Any = None,
        *,
        device: Any = None,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        super().__init__(budget, max_prefetch_bytes, host_budget, spill_dir)
        self._manage(model, optimizer, device)
