"""Adds Lazuli's spans to torch.profiler's tables and traces, and times a loader's batches for any profile.

PyTorch's profiler sees only the threads that it was started on, so the spans join it after it has stopped.
"""

import gzip
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler_util import FunctionEvent
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lazuli import runtime
from lazuli.patches import registry
from lazuli.profiling import files, recording, trace_format
from lazuli.profiling.spans import Timeline

_GZIP_MAGIC = b"\x1f\x8b"


def _after(method: str, addition: Any) -> None:
    @registry.around(torch.autograd.profiler.profile, method)
    def extended(original: Callable[..., Any], profile: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(profile, *args, **kwargs)
        addition(profile, result, *args, **kwargs)
        return result


def _timeline_of(profile: Any) -> Timeline | None:
    """None unless the process uses the device."""
    return getattr(profile, "_xla_timeline", None) if runtime.is_started() else None


def _start(profile: Any, _result: object) -> None:
    profile._xla_timeline = recording.start()
    profile._xla_clock_offset = time.time_ns() - time.monotonic_ns()


def _stop(profile: Any) -> None:
    """Waits for the device first, as PyTorch's profiler does for CUDA, so that the last run is there."""
    timeline = getattr(profile, "_xla_timeline", None)
    if timeline and not timeline.end:
        try:
            runtime.wait()
        finally:
            recording.stop(timeline)


def _add_to_events(profile: Any, events: list[FunctionEvent], results: Any, *_: Any, **__: Any) -> None:
    if (timeline := _timeline_of(profile)) is None:
        return
    origin = results.trace_start_ns() - profile._xla_clock_offset
    first_id = 1 + max((event.id for event in events), default=0)
    for index, span in enumerate(timeline.spans, first_id):
        # Asynchronous, or their time would be counted again in the "self" columns.
        event = FunctionEvent(  # type: ignore[no-untyped-call]
            id=index,
            name=span.title,
            trace_name=span.title,
            thread=span.thread,
            start_us=(span.start - origin) / 1000,
            end_us=(span.end - origin) / 1000,
            input_shapes=[],
            stack=[],
            is_async=True,
        )
        events.append(event)
    events.sort(key=lambda event: (event.time_range.start, -event.time_range.end))


def _add_to_file(profile: Any, _result: object, path: str | os.PathLike[str], *_: Any, **__: Any) -> None:
    timeline, file = _timeline_of(profile), Path(path)
    if timeline is None or not timeline.spans or not file.is_file():
        return
    saved = file.read_bytes()
    is_zipped = saved.startswith(_GZIP_MAGIC)
    text = gzip.decompress(saved) if is_zipped else saved
    # The file can be very large, so it is not parsed.
    if (opening := re.search(rb'"traceEvents":\s*\[\s*', text)) is None:
        return
    base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', text)
    origin = (int(base[1]) if base else 0) - profile._xla_clock_offset
    added = json.dumps(trace_format.events(timeline, origin))[1:-1].encode()
    rest = text[opening.end() :]
    text = text[: opening.end()] + added + (b"" if rest.startswith(b"]") else b",\n") + rest
    files.write(file, gzip.compress(text) if is_zipped else text)


def _stop_and_leave(leave: Callable[..., Any], profile: Any, *args: Any) -> Any:
    try:
        _stop(profile)
    finally:
        result = leave(profile, *args)
    return result


def _next_batch(next_batch: Callable[..., Any], iterator: Any) -> Any:
    if not recording.is_on():
        return next_batch(iterator)
    with recording.waiting_for_input():
        return next_batch(iterator)


def install() -> None:
    _after("_start_trace", _start)
    _after("_parse_kineto_results", _add_to_events)
    _after("export_chrome_trace", _add_to_file)
    registry.around(torch.autograd.profiler.profile, "__exit__")(_stop_and_leave)
    registry.around(_BaseDataLoaderIter, "__next__")(_next_batch)
