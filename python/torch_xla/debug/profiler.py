"""Timelines of recording, compiling, transfers, runs and waits, as files that Perfetto opens."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

import lazuli.runtime
from lazuli.profiling import recording, server, trace_format
from lazuli.profiling.spans import Timeline
from torch_xla._steps import sync
from torch_xla.core.xla_model import is_master_ordinal

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_lock = threading.Lock()
_started: tuple[Timeline, Path] | None = None


class Trace:
    """A `with` block that shows on the timeline as `name`, with `kwargs` as its details."""

    def __init__(self, name: str, **kwargs: object) -> None:
        self.name = name
        self._metadata = kwargs
        self._starts: list[int] = []

    def set_metadata(self, **kwargs: object) -> None:
        self._metadata |= kwargs

    def __enter__(self) -> Self:
        self._starts.append(time.monotonic_ns())
        return self

    def __exit__(self, *exception: object) -> None:
        start = self._starts.pop()
        if recording.is_on():
            metadata = {key: str(value) for key, value in self._metadata.items()}
            recording.add("user", start, str(self.name), metadata=metadata)


class StepTrace(Trace):
    """A `Trace` that ends with a marker, also if its block fails."""

    def __exit__(self, *exception: object) -> None:
        try:
            if not any(isinstance(part, (KeyboardInterrupt, SystemExit)) for part in exception):
                sync()
        finally:
            super().__exit__(*exception)


def trace_me(scope: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """A decorator that makes each call a `Trace`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def traced(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Records until `stop_trace`."""
    global _started
    with _lock:
        if _started:
            raise RuntimeError("a trace has already been started; call stop_trace() first")
        folder = trace_format.prepare_folder(log_dir)
        _started = recording.start(), folder


def stop_trace() -> Path:
    """Waits for the steps that have ended, writes the trace under `log_dir`, and returns its path."""
    global _started
    with _lock:
        if not _started:
            raise RuntimeError("no trace has been started; call start_trace() first")
        (timeline, folder), _started = _started, None
    try:
        lazuli.runtime.wait()
    finally:
        path = trace_format.save(trace_format.encode(recording.stop(timeline)), folder)
    return path


def start_server(port: int, only_on_master: bool = True) -> server.ProfilerServer | None:
    """Lets `trace` record this process, from this machine, for as long as the result is kept."""
    return server.ProfilerServer(port) if is_master_ordinal() or not only_on_master else None


def trace(
    service_addr: str,
    logdir: str | os.PathLike[str],
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: float = 120,
    interval_s: float = 5,
) -> list[Path]:
    """Records the servers at `service_addr`, such as "localhost:9012,localhost:9013", and returns the files.

    A server that is not up is tried every `interval_s` for `timeout_s`. A recording in which nothing happened
    is repeated, up to `num_tracing_attempts` in all. The two levels have no effect.
    """
    addresses = [server.parse_address(address) for address in service_addr.split(",")]
    server.check_times(delay_ms, duration_ms)
    folder = trace_format.prepare_folder(logdir)

    def record(address: tuple[str, int]) -> Path:
        recorded = server.fetch(server.connect(address, timeout_s, interval_s), delay_ms, duration_ms)
        for _ in range(num_tracing_attempts - 1):
            if trace_format.has_spans(recorded):
                break
            try:
                recorded = server.fetch(server.connect(address, 0, 0), 0, duration_ms)
            except (OSError, RuntimeError):
                break  # The program was idle because it had finished.
        return trace_format.save(recorded, folder)

    if len(addresses) == 1:
        return [record(addresses[0])]
    with ThreadPoolExecutor(len(addresses)) as pool:
        return list(pool.map(record, addresses))


def trace_detached(*args: Any, **kwargs: Any) -> threading.Thread:
    """Runs `trace` on a thread, which the process waits for before it exits."""
    thread = threading.Thread(target=trace, args=args, kwargs=kwargs, name="lazuli-trace")
    thread.start()
    return thread
