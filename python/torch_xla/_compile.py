"""`torch_xla.compile`: a function or block whose work is one step."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lazuli import _native
from torch_xla._steps import sync, then_sync

# lz_grouping of lazuli.h.
_UNGROUPED, _GROUPED, _UNBROKEN = range(3)


@contextlib.contextmanager
def _one_step(grouping: int, name: str, most_graphs: int | None, graphs: set[int]) -> Iterator[None]:
    core = _native.core()
    outer = core.lz_thread_grouping()
    if outer == _UNGROUPED:  # An inner block is part of the outer one's step.
        sync()
    outer_digest = core.lz_thread_swap_digest(0)
    with then_sync() if outer == _UNGROUPED else contextlib.nullcontext():
        try:
            core.lz_thread_set_grouping(max(outer, grouping))
            yield
        finally:
            core.lz_thread_set_grouping(outer)
            graph = core.lz_thread_swap_digest(0)
            core.lz_thread_swap_digest(hash((outer_digest, graph)))
        if most_graphs is not None and graph not in graphs:
            if len(graphs) >= most_graphs:
                raise RuntimeError(
                    f"{name} traced other operators or shapes than in its earlier calls, and so has more "
                    f"than max_different_graphs={most_graphs} graphs. PT_XLA_DEBUG=1 shows what changes."
                )
            graphs.add(graph)


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Makes a block, or each call of a function that it decorates, a step of its own, also if it raises."""
    if _native.core().lz_thread_is_eager():
        with compile():
            yield
    else:  # Not grouped, so that the device may start on it early.
        sync()
        with then_sync():
            yield


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool | None = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: Mapping[str, Any] | None = None,
) -> Any:
    """Makes each call of `f` a step of its own, also in eager mode. Its Python runs on every call.

    Without `f` it is a decorator, or a context manager. With `full_graph`, a read or marker that would split
    the step raises. A call that would make more than `max_different_graphs` different steps raises.
    """
    if f is not None and not callable(f):
        raise TypeError(f"torch_xla.compile needs a function or a module, not {type(f).__name__}")
    if max_different_graphs is not None and max_different_graphs < 1:
        raise ValueError(f"max_different_graphs is {max_different_graphs}; it must be at least 1")
    if custom_compile_options:
        raise NotImplementedError("custom_compile_options is not implemented. XLA_FLAGS sets XLA's options.")
    name = name or str(getattr(f, "__name__", "the compiled function"))
    step = _one_step(_UNBROKEN if full_graph else _GROUPED, name, max_different_graphs, set())
    return step if f is None else step(f)
