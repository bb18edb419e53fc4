"""Lets optimizers run without importing Dynamo, which takes as long as importing torch.

They import it only to mark where it must stop tracing. Until something else loads it nothing can trace, so
the marks are left out. They are back as soon as it is loaded. Functions are changed in place, because
schedulers and hooks keep references to them.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch

from lazuli.patches import registry
from lazuli.patches.imports import after_import

_UNTRACED_METHODS = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
# Where `torch._disable_dynamo` keeps what it calls in a function's place.
_UNTRACED_FORM = "__dynamo_disable"
# All that torch's wrapper of `step` names. One that names anything else may do more, and is left alone.
_STEP_NAMES = {
    *("cast", "Optimizer", "defaults", "is_grad_enabled", "set_grad_enabled"),
    *("torch._dynamo", "_dynamo", "graph_break"),
}
# Dynamo imports these, so a script that has made an optimizer can reach them with no import of its own.
SUBMODULES = {
    "torch._functorch": ("config",),
    "torch.distributed": ("fsdp", "functional_collectives", "nn", "tensor"),
    "torch.fx.experimental": ("recording", "symbolic_shapes"),
    "torch.fx.passes": ("graph_transform_observer",),
}


def _step_without_graph_breaks(func: Any = None) -> CodeType:
    """Code for torch's wrapper, whose closure holds `func` and whose globals hold `torch`."""

    def step(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(args[0].defaults["differentiable"]):
            return func(*args, **kwargs)

    return step.__code__


def _submodule(package: ModuleType, name: str) -> ModuleType:
    path = f"{package.__name__}.{name}"
    if name in SUBMODULES[package.__name__] and importlib.util.find_spec(path):
        return importlib.import_module(path)
    raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")


def install() -> None:
    if "torch._dynamo" in sys.modules:
        return
    undoings: list[Callable[[], object]] = []
    for name in _UNTRACED_METHODS:
        if method := getattr(getattr(torch.optim.Optimizer, name), "__wrapped__", None):
            vars(method)[_UNTRACED_FORM] = method
            undoings.append(functools.partial(vars(method).pop, _UNTRACED_FORM))
    for optimizer in torch.optim.Optimizer.__subclasses__():
        step: Any = vars(optimizer).get("step")
        code = getattr(step, "__code__", None)
        if code and set(code.co_names) == _STEP_NAMES and code.co_freevars == ("func",):
            step.__code__ = _step_without_graph_breaks()
            undoings.append(functools.partial(setattr, step, "__code__", code))
    for package in filter(None, map(sys.modules.get, SUBMODULES)):
        if "__getattr__" not in vars(package):
            registry.put(package, "__getattr__", functools.partial(_submodule, package))
            undoings.append(functools.partial(delattr, package, "__getattr__"))

    def undo(_dynamo: ModuleType) -> None:
        while undoings:
            undoings.pop()()

    after_import("torch._dynamo", undo)
