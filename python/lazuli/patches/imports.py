"""Acts on another package's module without importing it, whichever of the two is imported first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[Any], None]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, action: _Action) -> None:
        self._loader: Any = spec.loader
        self._spec, self._action = spec, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, _Action] = {}
        self.due: set[str] = set()

    def act_on_loaded(self) -> None:
        """A module that imports torch_xla is not whole until later, so this is tried again at each import."""
        for name in list(self.due):
            module = sys.modules.get(name)
            if name in self.due and not getattr(getattr(module, "__spec__", None), "_initializing", False):
                self.due.remove(name)
                if module:
                    self.actions[name](module)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.act_on_loaded()
        if name not in self.actions:
            return None
        # Only the later finders: an earlier one has declined, or is itself asking this one.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _Loader(spec, self.actions[name])  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def catch_up() -> None:
    """Acts on modules that were themselves importing torch_xla, in case nothing has been imported since."""
    _finder.act_on_loaded()


def after_import(name: str, action: _Action) -> None:
    """Calls `action(module)` now if the module is loaded, and each time that it is. One action a name."""
    _finder.actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.due.add(name)
    _finder.act_on_loaded()
