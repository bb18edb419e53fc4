"""torch_xla.debug.metrics."""

import time

import pytest
import torch

import lazuli.metrics
import torch_xla
import torch_xla.debug.metrics as met

TIMES = ["CompileTime", "ExecuteTime", "TransferFromDeviceTime", "TransferToDeviceTime"]


@pytest.fixture(autouse=True)
def _cleared():
    torch_xla.sync(wait=True)
    met.clear_all()


def run_steps(count, size):
    """Give each test a `size` of its own, so that its first step compiles."""
    for _ in range(count):
        result = torch.ones(size, 1, 1, 7).to("xla").neg()
        torch_xla.sync(wait=True)
        result.cpu()


def fall_back():
    torch.linalg.eigvals(torch.eye(2).to("xla"))


def test_steps_are_counted_and_timed():
    assert (met.counter_names(), met.metric_names(), met.metrics_report()) == ([], [], "")
    assert met.counter_value("MarkStep") is met.metric_data("ExecuteTime") is None
    started = time.time()
    run_steps(3, size=101)
    assert [met.counter_value(name) for name in ("MarkStep", "UncachedCompile", "CachedCompile")] == [3, 1, 2]
    assert [met.metric_data(name)[0] for name in TIMES] == [1, 3, 3, 3]
    assert set(TIMES) <= set(met.metric_names())
    _, total, samples = met.metric_data("ExecuteTime")
    assert total == pytest.approx(sum(value for _, value in samples))
    assert all(started <= when <= time.time() and value > 0 for when, value in samples)
    assert met.executed_fallback_ops() == []


def test_counters_and_metrics_are_cleared_apart():
    run_steps(1, size=102)
    met.clear_counters()
    assert not met.counter_names() and met.metric_names()
    run_steps(1, size=102)
    met.clear_metrics()
    assert met.counter_names() and not met.metric_names()


def test_each_fallback_has_a_counter_and_is_in_every_report():
    fall_back()
    fall_back()
    (name,) = met.executed_fallback_ops()
    assert name.startswith("aten::") and "eig" in name
    for report in met.metrics_report(), met.short_metrics_report(), met.short_metrics_report(["MarkStep"]):
        assert f"Counter: {name}\n  Value: 2\n" in report


def test_the_report_has_upstreams_format(monkeypatch):
    samples = {
        "ExecuteTime": lazuli.metrics.Metric(count=3, total=61_024_158_851, samples=[(10, 1500), (12, 3e6)]),
        "GraphSize": lazuli.metrics.Metric(count=1, total=6, samples=[(10, 6)]),
    }
    monkeypatch.setattr(lazuli.metrics, "samples", lambda: samples)
    monkeypatch.setattr(lazuli.metrics, "counters", lambda: {"MarkStep": 3, "Other": 1})
    low, high = "001.500us", "003ms000.000us"
    assert met.short_metrics_report().splitlines() == [
        "Metric: ExecuteTime",
        "  TotalSamples: 3",
        "  Accumulator: 01m01s024ms158.851us",
        "  ValueRate: 001ms500.750us / second",
        "  Rate: 1 / second",
        f"  Percentiles: 1%={low}; 5%={low}; 10%={low}; 20%={low}; 50%={high}; 80%={high}; 90%={high}; "
        f"95%={high}; 99%={high}",
        "Counter: MarkStep",
        "  Value: 3",
    ]
    chosen = met.short_metrics_report(["Other", "Absent"], ["GraphSize"])
    assert chosen.startswith(
        "Metric: GraphSize\n  TotalSamples: 1\n  Accumulator: 6.00\n  Percentiles: 1%=6.00;"
    )
    assert chosen.endswith("99%=6.00\nCounter: Other\n  Value: 1\n")
