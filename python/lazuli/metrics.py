"""The core's counters and sampled metrics. Those at zero are left out. Nothing here starts the runtime."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from lazuli import _c_api, _native

# In the order of lz_site_kind.
_SITE_KINDS = ("compile", "load", "sync", "fallback")


@dataclass(frozen=True)
class Metric:
    count: int
    total: float
    # The latest, oldest first, as (seconds since the epoch, value). Times are in nanoseconds.
    samples: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Site:
    """A line of the user's code at which the host was held up."""

    kind: str  # One of _SITE_KINDS.
    name: str  # What changed, "read" or "wait", or the operator.
    line: str
    count: int
    seconds: float
    # For the latest compile or load.
    explanation: str
    advice: str


def _read(counters: bool) -> Iterator[_c_api.Metric]:
    metric = _c_api.Metric()
    for index in itertools.count():
        if not _native.core().lz_metric_at(index, metric):
            return
        if metric.is_counter == counters and metric.count != 0:
            yield metric


def counters() -> dict[str, int]:
    return {metric.name.decode(): metric.count for metric in _read(counters=True)}


def samples() -> dict[str, Metric]:
    return {
        metric.name.decode(): Metric(
            metric.count,
            metric.total,
            tuple((sample.time, sample.value) for sample in metric.samples[: metric.sample_count]),
        )
        for metric in _read(counters=False)
    }


def sites() -> list[Site]:
    """Since the counters were cleared, in the order in which they were first reached."""
    found: list[Site] = []
    site = _c_api.Site()
    while _native.core().lz_site_at(len(found), site):
        name, line, detail = (text.decode(errors="replace") for text in (site.name, site.line, site.detail))
        explanation, _, advice = detail.rpartition("\n")
        found.append(
            Site(_SITE_KINDS[site.kind], name, line, site.count, site.total_ns / 1e9, explanation, advice)
        )
    return found


def clear(counters: bool = True, sampled: bool = True) -> None:
    _native.core().lz_metrics_clear(counters, sampled)
    if counters:
        _native.core().lz_sites_clear()
