"""Fake data, timing, nested values, and reading the environment."""

import contextlib
import itertools
import os
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

from lazuli import _settings
from torch_xla._nests import DataWrapper as DataWrapper
from torch_xla._nests import for_each_instance as for_each_instance
from torch_xla._nests import for_each_instance_rewrite as for_each_instance_rewrite

_Batch = TypeVar("_Batch")
_Print = Callable[..., None]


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


def check_env_flag(name: str, default: str = "") -> bool:
    """Whether a variable is on, or is a number above 0."""
    return bool(getenv_as(name, bool, default.lower() not in ("", "0", "false")))


def eprint(*args: object, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def null_print(*args: object, **kwargs: Any) -> None:
    pass


def get_print_fn(debug: bool | None = None) -> _Print:
    """`eprint` if `debug`, or by default if the variable DEBUG is on."""
    return eprint if (check_env_flag("DEBUG") if debug is None else debug) else null_print


class TimedScope:
    """A `with` block that prints `msg` and the host's time in it. A `printfn` of None is `get_print_fn()`."""

    def __init__(self, msg: str = "", printfn: _Print | None = eprint) -> None:
        self._msg, self._print = msg, printfn or get_print_fn()

    def set_error(self, error: object) -> None:
        """Nothing is printed after an error."""
        if error is not None:
            self._print = null_print

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._print(f"{self._msg}{(time.perf_counter() - self._start) * 1e3:.3f}ms")


def timed(fn: Callable[[], Any], msg: str = "", printfn: _Print | None = eprint) -> Any:
    with TimedScope(msg, printfn):
        return fn()


class TmpFolder:
    """A folder, at `name`, that lasts as long as this object."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


def get_free_tcp_ports(n: int = 1) -> list[int]:
    """Different ones, which another program may yet take."""
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(n)]


def parallel_work(num_workers: int, fn: Callable[..., Any], *args: Iterable[Any]) -> list[Any]:
    """`map`, on threads."""
    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(fn, *args))
