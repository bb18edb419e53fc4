"""Takes back what an optimizer noted in Python for an update that the device has since undone.

On the CPU, a bad batch raises before `optimizer.step()` is reached. Here the step was recorded: it made its
first state, which is now poisoned, and counted itself in `state["step"]`, which lives on the host.
"""

import dataclasses
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lazuli import _native, runtime


@dataclasses.dataclass
class _Ledger:
    failures_seen: int = 0
    # One of the host's step counts, which loading a state replaces.
    witness: object = None
    # Updates since then, as the host and the device count them. The latter is undone with the weights.
    called: int = 0
    applied: torch.Tensor | None = None


_ledgers: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Ledger] = weakref.WeakKeyDictionary()


def _ledger_of(optimizer: torch.optim.Optimizer) -> _Ledger | None:
    """None for one whose first parameter is not on xla."""
    if torch.compiler.is_compiling():
        return None
    if (ledger := _ledgers.get(optimizer)) is None:
        first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        if getattr(first, "is_xla", False):
            ledger = _ledgers[optimizer] = _Ledger()
            # A wrapper, such as accelerate's, has no hooks of its own.
            if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
                optimizer.register_state_dict_pre_hook(_recover)
    return ledger


def _host_count(optimizer: torch.optim.Optimizer, state: Any) -> Any:
    """A tensor, or for SparseAdam, which counts with an int, the state that has that."""
    count = state.get("step") if isinstance(state, dict) else None
    if isinstance(count, int) and isinstance(optimizer, torch.optim.SparseAdam):
        return state
    return count if isinstance(count, torch.Tensor) and count.is_cpu else None


def _is_poisoned(value: object) -> bool:
    value = getattr(value, "_local_tensor", value)  # A DTensor's.
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if is_plain and isinstance(value, torch.Tensor) and value.is_sparse:
        value = value._values()
    return is_plain and getattr(value, "is_xla", False) and bool(_native.call("is_poisoned", value))


def _recover(optimizer: torch.optim.Optimizer, *_: object) -> None:
    ledger = _ledger_of(optimizer)
    if ledger is None or ledger.failures_seen == _native.core().lz_runtime_failure_count():
        return
    runtime.wait()  # Raises an error that has not been told yet, before any part of the update is made.
    ledger.failures_seen = _native.core().lz_runtime_failure_count()
    counts = [
        count for state in optimizer.state.values() if (count := _host_count(optimizer, state)) is not None
    ]
    if ledger.applied is not None and any(count is ledger.witness for count in counts):
        undone = ledger.called - int(ledger.applied)
        for count in counts:
            if isinstance(count, dict):
                count["step"] = max(count["step"] - undone, 0)
            else:
                count.sub_(undone).clamp_(min=0)
    ledger.witness = ledger.applied = None
    for parameter, state in list(optimizer.state.items()):
        if isinstance(state, dict) and any(map(_is_poisoned, state.values())):
            del optimizer.state[parameter]


def _note_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if (ledger := _ledger_of(optimizer)) is None or not optimizer.state:
        return
    parameter, state = next(iter(optimizer.state.items()))
    if (count := _host_count(optimizer, state)) is None:
        return
    if ledger.applied is None or count is not ledger.witness:
        ledger.witness, ledger.called = count, 0
        ledger.applied = torch.zeros((), dtype=torch.int32, device="cpu").to(parameter.device)
    ledger.applied.add_(1)
    ledger.called += 1


def install() -> None:
    register_optimizer_step_pre_hook(_recover)
    register_optimizer_step_post_hook(_note_update)
