"""Fake data, and reading the environment."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from lazuli import _settings

_Batch = TypeVar("_Batch")


class SampleGenerator(Generic[_Batch]):
    """Stands in for a DataLoader: every pass yields the same `data`, `sample_count` times."""

    def __init__(self, data: _Batch, sample_count: int) -> None:
        self._data = data
        self._sample_count = sample_count
        self._own_pass = iter(self)

    def __iter__(self) -> Iterator[_Batch]:
        return itertools.repeat(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count

    def __next__(self) -> _Batch:
        return next(self._own_pass)

    next = __next__


class FnDataGenerator:
    """Stands in for a DataLoader: `count` pairs of `gen_tensor(batch_size, *dims)` and `func` of that."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._func, self._gen_tensor, self._count = func, gen_tensor, count
        self._shape = (batch_size, *(dims or [1]))
        self._own_pass = iter(self)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for _ in range(self._count):
            data = self._gen_tensor(*self._shape)
            yield data, self._func(data)

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> tuple[Any, Any]:
        return next(self._own_pass)

    next = __next__


def as_list(t: Any) -> Any:
    """A list or a tuple as it is, and anything else in a list."""
    return t if isinstance(t, (list, tuple)) else [t]


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    """An environment variable converted by `type`, or `defval` if it is unset."""
    if name not in os.environ:
        return defval
    text = _settings.text(name)
    try:
        if type is bool:
            return bool(int(text)) if text.isdecimal() else _settings.flag(name)
        return type(text)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read the environment variable {name}={text!r}: {error}") from None
