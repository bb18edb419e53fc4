"""Finding and replacing what lies inside containers and other objects."""

import copy
import operator
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_NOT_DATA = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


class DataWrapper:
    """A subclass says which tensors of a batch go to the device, and what the batch is once they have."""

    def get_tensors(self) -> Sequence[Any]:
        raise NotImplementedError(f"{type(self).__name__} must override get_tensors()")

    def from_tensors(self, tensors: list[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must override from_tensors()")


def map_tensors(data: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return for_each_instance_rewrite(data, torch.is_tensor, convert)


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], object]) -> None:
    """Calls `fn` once on each item that `for_each_instance_rewrite` would convert."""

    def look(item: Any) -> Any:
        fn(item)
        return item

    for_each_instance_rewrite(value, select_fn, look)


def for_each_instance_rewrite(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> Any:
    """`value` with `fn` of each selected item, in containers and in objects' attributes.

    `value` is not changed. What appears twice is converted once, and what holds nothing new is not copied.
    """
    results: dict[int, Any] = {}
    visited = []  # Kept alive, so that no id is reused.

    def visit(item: Any) -> Any:
        if id(item) not in results:
            visited.append(item)
            results[id(item)] = item  # Ends a cycle.
            results[id(item)] = fn(item) if select_fn(item) else _rebuild(item, visit)
        return results[id(item)]

    try:
        return visit(value)
    finally:
        # `visit` refers to itself, so the tensors would otherwise live until the next garbage collection.
        results.clear()
        visited.clear()


def _rebuild(item: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(item, DataWrapper):
        return item.from_tensors([visit(tensor) for tensor in item.get_tensors()])
    if isinstance(item, (set, frozenset)):
        members = [visit(member) for member in item]
        return item if all(map(operator.is_, members, item)) else type(item)(members)
    if isinstance(item, PackedSequence):  # Its batch sizes must stay on the CPU.
        return item._replace(
            data=visit(item.data),
            sorted_indices=visit(item.sorted_indices),
            unsorted_indices=visit(item.unsorted_indices),
        )

    def changed(pairs: Any) -> dict[Any, Any]:
        return {key: new for key, old in pairs if (new := visit(old)) is not old}

    entries = {}
    if isinstance(item, dict):
        pairs = [(visit(key), visit(value)) for key, value in item.items()]
        if any(new is not old for (new, _), old in zip(pairs, item, strict=True)):
            item = copy.copy(item)
            item.clear()
            item.update(pairs)
            return item
        entries = changed(item.items())
    elif isinstance(item, (list, tuple, deque)):
        entries = changed(enumerate(item))
    if entries and isinstance(item, tuple):
        values = [entries.get(index, old) for index, old in enumerate(item)]
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)

    attributes = {} if isinstance(item, _NOT_DATA) else changed(_attributes(item).items())
    if not entries and not attributes:
        return item
    result = copy.copy(item)
    for key, value in entries.items():
        result[key] = value
    for name, value in attributes.items():
        object.__setattr__(result, name, value)  # Also sets a frozen dataclass's.
    return result


def _attributes(item: Any) -> dict[str, Any]:
    """What is in an object's __dict__ and __slots__."""
    state: Any = (
        object.__getstate__(item) if hasattr(item, "__dict__") or hasattr(item, "__slots__") else None
    )
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}
