"""Counters and timings, under PyTorch/XLA's names and in its report format. Times are in nanoseconds."""

from collections.abc import Iterable

import lazuli.metrics

_SHORT_COUNTERS = ("CachedCompile", "UncachedCompile", "MarkStep")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)
# (name, nanoseconds, digits)
_TIME_UNITS = (("d", 86400e9, 2), ("h", 3600e9, 2), ("m", 60e9, 2), ("s", 1e9, 2), ("ms", 1e6, 3))


def counter_names() -> list[str]:
    """The counters that have counted since they were last cleared."""
    return sorted(lazuli.metrics.counters())


def counter_value(name: str) -> int | None:
    """None if the counter has not counted."""
    return lazuli.metrics.counters().get(name)


def metric_names() -> list[str]:
    """The metrics that have been sampled since they were last cleared."""
    return sorted(lazuli.metrics.samples())


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """(number of samples, their sum, the latest as (Unix time, value) pairs), or None if there are none."""
    metric = lazuli.metrics.samples().get(name)
    return None if metric is None else (metric.count, metric.total, metric.samples)


def executed_fallback_ops() -> list[str]:
    """The operators that ran on the host, such as "aten::nonzero"."""
    return [name for name in counter_names() if "::" in name and not name.startswith("Kernel::")]


def clear_counters() -> None:
    lazuli.metrics.clear(counters=True, sampled=False)


def clear_metrics() -> None:
    lazuli.metrics.clear(counters=False, sampled=True)


def clear_all() -> None:
    lazuli.metrics.clear(counters=True, sampled=True)


def metrics_report() -> str:
    """Every metric and counter, as text."""
    return _metric_lines(metric_names()) + _counter_lines(counter_names())


def short_metrics_report(
    counter_names: list[str] | None = None, metric_names: list[str] | None = None
) -> str:
    """Every fallback, and the named metrics and counters: by default compiles, runs and transfers."""
    counters = dict.fromkeys([*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()])
    return _metric_lines(metric_names or _SHORT_METRICS) + _counter_lines(counters)


def _counter_lines(names: Iterable[str]) -> str:
    counters = lazuli.metrics.counters()
    return "".join(f"Counter: {name}\n  Value: {counters[name]}\n" for name in names if name in counters)


def _metric_lines(names: Iterable[str]) -> str:
    metrics = lazuli.metrics.samples()
    return "".join(_describe(name, metrics[name]) for name in names if name in metrics)


def _describe(name: str, metric: lazuli.metrics.Metric) -> str:
    show = _duration if name.endswith("Time") else "{:.2f}".format
    lines = [f"Metric: {name}", f"TotalSamples: {metric.count}", f"Accumulator: {show(metric.total)}"]
    values = sorted(value for _, value in metric.samples)
    seconds = metric.samples[-1][0] - metric.samples[0][0]
    if seconds > 0:
        lines.append(f"ValueRate: {show(sum(values) / seconds)} / second")
        lines.append(f"Rate: {len(values) / seconds:g} / second")
    lines.append(
        "Percentiles: " + "; ".join(f"{p}%={show(values[len(values) * p // 100])}" for p in _PERCENTILES)
    )
    return "\n  ".join(lines) + "\n"


def _duration(nanoseconds: float) -> str:
    """Such as 01s024ms158.851us."""
    text = ""
    for unit, size, digits in _TIME_UNITS:
        count, nanoseconds = divmod(nanoseconds, size)
        if count:
            text += f"{count:0{digits}.0f}{unit}"
    return f"{text}{nanoseconds / 1e3:07.3f}us"
