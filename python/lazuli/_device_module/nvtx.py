"""The ranges of `torch.cuda.nvtx`, as spans of `torch.profiler`."""

import threading

from torch.autograd.profiler import record_function


class _Open(threading.local):
    def __init__(self) -> None:
        self.spans: list[record_function] = []


_open = _Open()


def range(msg: str, *args: object, **kwargs: object) -> record_function:
    return record_function(msg.format(*args, **kwargs) if args or kwargs else msg)


def range_push(msg: str) -> int:
    """Returns the range's depth."""
    _open.spans.append(range(msg).__enter__())  # type: ignore[no-untyped-call]
    return len(_open.spans) - 1


def range_pop() -> int:
    """Returns the depth of the range that ends, or -1 if none is open."""
    if not _open.spans:
        return -1
    _open.spans.pop().__exit__(None, None, None)
    return len(_open.spans)


def mark(msg: str) -> None:
    with range(msg):
        pass
