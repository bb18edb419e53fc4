"""Collects the core's spans and Python's. Any number of recordings can be open at once."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping

from lazuli import _c_api, _lines, _native
from lazuli.profiling.spans import Span, Timeline

# In the order of lz_trace_kind.
_KINDS = ("record", "compile", "load", "execute", "upload", "download", "wait", "fallback")
_MAX_SPANS = 1 << 20
_EventBatch = _c_api.TraceEvent * 64

_lock = threading.RLock()
_open: list[Timeline] = []


def is_on() -> bool:
    return bool(_open)


def start() -> Timeline:
    """A timeline that grows until it is given to `stop`."""
    with _lock:
        _collect()
        if not _open:
            _native.core().lz_trace_enable(True)
        _open.append(timeline := Timeline(time.monotonic_ns()))
        return timeline


def stop(timeline: Timeline) -> Timeline:
    with _lock:
        _collect()
        timeline.end = time.monotonic_ns()
        names = {thread.native_id: thread.name for thread in threading.enumerate() if thread.native_id}
        timeline.thread_names |= names
        _open[:] = [other for other in _open if other is not timeline]
        if not _open:
            _native.core().lz_trace_enable(False)
        return timeline


def add(
    kind: str, start: int, name: str = "", line: str = "", metadata: Mapping[str, str] | None = None
) -> None:
    """Adds a span of this thread that ends now."""
    span = Span(kind, start, time.monotonic_ns(), threading.get_native_id(), name, line, metadata=metadata)
    with _lock:
        _collect()  # Or Python's spans could fill a timeline before any of the core's had joined it.
        for timeline in _open:
            timeline.thread_names[span.thread] = threading.current_thread().name
        _share(span)


@contextlib.contextmanager
def waiting_for_input() -> Iterator[None]:
    started = time.monotonic_ns()
    try:
        yield
    finally:
        if _open:
            add("input", started, line=_lines.of(sys._getframe()))


def _share(span: Span) -> None:
    for timeline in _open:
        if len(timeline.spans) >= _MAX_SPANS:
            timeline.dropped += 1
        elif span.end >= timeline.start:
            timeline.spans.append(
                span._replace(start=timeline.start) if span.start < timeline.start else span
            )


@functools.lru_cache(maxsize=1024)
def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _collect() -> None:
    events, dropped = _EventBatch(), ctypes.c_int64()
    while count := _native.core().lz_trace_take(events, len(events), dropped):
        for timeline in _open:
            timeline.dropped += dropped.value
        for event in events[:count]:
            texts = _text(event.name), _text(event.line), _text(event.detail)
            _share(
                Span(
                    _KINDS[event.kind],
                    event.start_ns,
                    event.end_ns,
                    event.thread,
                    *texts,
                    event.number,
                    event.device,
                )
            )


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if _open:
        _open.clear()
        _native.core().lz_trace_enable(False)


os.register_at_fork(after_in_child=_forget_in_child)
