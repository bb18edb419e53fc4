"""The two ways to patch, which keep a list of what they have changed."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

patched: set[str] = set()


def put(owner: Any, name: str, value: object) -> None:
    """Adds or replaces an attribute of a module or a class."""
    patched.add(name if isinstance(owner, ModuleType) else f"{owner.__name__}.{name}")
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function or a method by the decorated one, which takes the old one first."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patch(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        # TorchScript, which torch.distributed.optim runs as it is imported, can compile only the original.
        vars(patch)["__prepare_scriptable__"] = lambda: original
        put(owner, name, patch)

    return replace
