"""torch_xla.debug.profiler, and the same spans in torch.profiler."""

import gzip
import itertools
import json
import socket
import threading
from collections import Counter

import pytest
import torch
from support.source_lines import line_of
from torch.utils.data import DataLoader

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
from lazuli.profiling import recording


def every_span(backend):
    kinds = ["record", "execute", "upload", "download", "wait", "input", *["compile"] * (backend == "xla")]
    return {"train", "forward", *(f"xla::{kind}" for kind in kinds)}


@pytest.fixture(autouse=True)
def _idle():
    torch_xla.sync(wait=True)
    yield
    assert not recording.is_on()


def train(size):
    """Three steps. Give each test a `size` of its own, so that the first compiles."""
    for step, batch in enumerate(DataLoader(torch.ones(6, size), batch_size=2)):
        with xp.StepTrace("train", step_num=step):
            with xp.Trace("forward"):
                loss = batch.to("xla").cos().sum()
            loss.item()


def events_in(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]


def spans_in(path, name=None):
    spans = [event for event in events_in(path) if event["ph"] == "X" and name in (None, event["name"])]
    return sorted(spans, key=lambda span: span["ts"])


def end_of(span):
    return span["ts"] + span["dur"]


def contains(outer, inner):
    return outer["ts"] <= inner["ts"] and end_of(inner) <= end_of(outer)


def traced(folder, work, *arguments):
    xp.start_trace(folder)
    try:
        work(*arguments)
    finally:
        path = xp.stop_trace()
    return path


# ---- start_trace ----


def test_a_trace_has_every_kind_of_span_with_its_details(tmp_path, backend):
    path = traced(tmp_path, train, 301)
    assert list(tmp_path.glob("plugins/profile/*/*")) == [path] and path.name.endswith(".trace.json.gz")
    counts = Counter(span["name"] for span in spans_in(path))
    # The loader is asked once more, and has nothing.
    unusual = {"xla::compile": 1, "xla::input": 4}
    assert counts == {name: unusual.get(name, 3) for name in every_span(backend)}

    def details(name):
        return [span["args"] for span in spans_in(path, name)]

    assert details("train") == [{"step_num": str(step)} for step in range(3)]
    assert details("xla::upload") == [{"bytes": 2 * 301 * 4}] * 3
    assert details("xla::record") == [{"operators": 2}] * 3
    assert details("xla::wait") == [{"line": line_of(train, "item"), "cause": "read"}] * 3
    assert details("xla::input") == [{"line": line_of(train, "DataLoader")}] * 4
    (program,) = {executed["program"] for executed in details("xla::execute")}
    for compiled in details("xla::compile"):
        assert compiled["why"] and compiled["to do"] and compiled["line"] == line_of(train, "cos")
        assert compiled["program"] == program
    for name in "forward", "xla::record", "xla::execute":
        assert all(map(contains, spans_in(path, "train"), spans_in(path, name))), name


def test_rows_are_named_and_their_spans_nest(tmp_path):
    def overlap():
        first, second = xp.Trace("first").__enter__(), xp.Trace("second").__enter__()
        train(302)
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)

    path = traced(tmp_path, overlap)
    rows = {
        event["tid"]: event["args"]["name"] for event in events_in(path) if event["name"] == "thread_name"
    }
    row_of = {span["name"]: rows[span["tid"]] for span in spans_in(path)}
    assert (row_of["xla::record"], row_of["xla::execute"]) == ("xla:0 recording", "xla:0 running")
    assert row_of["first"] == row_of["second"] == threading.current_thread().name
    for a, b in itertools.combinations(spans_in(path), 2):
        assert a["tid"] != b["tid"] or end_of(a) <= b["ts"] + 1e-6 or contains(a, b), (a, b)


def test_a_device_loader_a_fallback_and_a_decorated_function_are_recorded(tmp_path):
    @xp.trace_me("solve")
    def solve(matrix):
        return torch.linalg.eigvals(matrix)

    def work():
        for matrix in pl.MpDeviceLoader([torch.eye(2)] * 2, "xla"):
            assert solve(matrix).shape == (2,)

    spans = spans_in(traced(tmp_path, work))
    assert [span["name"] for span in spans].count("solve") == 2
    assert {span["args"]["line"] for span in spans if span["name"] == "xla::input"} == {line_of(work, "Mp")}
    fallbacks = [span["args"]["line"] for span in spans if span["name"].startswith("xla::fallback aten::")]
    assert fallbacks == [line_of(solve, "eigvals")] * 2


def test_a_trace_has_nothing_from_before_it_and_replaces_no_other(tmp_path):
    first = traced(tmp_path, train, 303)
    train(303)
    second = traced(tmp_path, lambda: None)
    assert spans_in(first) and not spans_in(second)


def test_a_step_trace_is_a_marker_also_if_it_fails():
    met.clear_counters()
    with xp.Trace("no marker"), xp.StepTrace("step"):
        assert met.counter_value("MarkStep") is None
    with pytest.raises(KeyError), xp.StepTrace("step"):
        raise KeyError
    with pytest.raises(KeyboardInterrupt), xp.StepTrace("step"):
        raise KeyboardInterrupt
    assert met.counter_value("MarkStep") == 2


def test_a_full_timeline_keeps_its_first_steps_and_counts_the_rest(monkeypatch, backend):
    monkeypatch.setattr(recording, "_MAX_SPANS", 10)
    timeline = recording.start()
    train(304)
    recording.stop(timeline)
    assert len(timeline.spans) == 10 and timeline.dropped == 15 + (backend == "xla")
    assert {"record", "execute", "user"} <= {span.kind for span in timeline.spans}


def test_misuse_is_refused_before_anything_is_recorded(tmp_path):
    with pytest.raises(RuntimeError, match="no trace has been started"):
        xp.stop_trace()
    with pytest.raises(RuntimeError, match="already been started"):
        traced(tmp_path, xp.start_trace, tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        xp.start_trace("gs://bucket/logs")
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file"):
        xp.start_trace(tmp_path / "file")


# ---- The server ----


@pytest.fixture
def server():
    server = xp.start_server(0)
    yield server
    server.close()


def test_a_running_program_is_traced_through_its_server(server, tmp_path):
    assert server.address == ("127.0.0.1", server.port)
    thread = xp.trace_detached(f"localhost:{server.port}", tmp_path, duration_ms=100, num_tracing_attempts=99)
    while thread.is_alive():
        with xp.StepTrace("served"):
            torch.ones(305).to("xla").neg_()
        thread.join(0.005)
    (path,) = tmp_path.glob("plugins/profile/*/*")
    assert spans_in(path)


def test_a_server_outlives_bad_requests_and_can_record_beside_start_trace(server, tmp_path, backend):
    for request in b"GET / HTTP/1.1\n", b"trace 0 999999999\n":
        with socket.create_connection(server.address) as client, client.makefile("rb") as reader:
            client.sendall(request)
            assert reader.readline().startswith(b"error expected `trace DELAY_MS DURATION_MS`")

    def work():
        (idle,) = xp.trace(f"127.0.0.1:{server.port}", tmp_path, duration_ms=1)
        assert events_in(idle) and not spans_in(idle)
        train(306)

    assert {span["name"] for span in spans_in(traced(tmp_path, work))} == every_span(backend)


def test_server_errors_name_their_cause(server, tmp_path):
    with pytest.raises(RuntimeError, match=f"cannot listen on port {server.port}"):
        xp.start_server(server.port)
    with pytest.raises(ValueError, match="like localhost:9012"):
        xp.trace("9012", tmp_path)
    with pytest.raises(ValueError, match="must be from 0"):
        xp.trace(f"127.0.0.1:{server.port}", tmp_path, duration_ms=-1)
    with socket.socket() as silent:  # Holds a port on which nothing listens.
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RuntimeError, match="no profiler server answers"):
            xp.trace(f"127.0.0.1:{silent.getsockname()[1]}", tmp_path, timeout_s=0)
    assert not list(tmp_path.glob("plugins/profile/*"))


# ---- torch.profiler ----


@pytest.mark.parametrize(("name", "size"), [("trace.json", 307), ("trace.json.gz", 308)])
def test_torch_profiler_has_the_same_spans(tmp_path, name, size, backend):
    def work():
        with torch.profiler.profile() as profile:
            train(size)
        profile.export_chrome_trace(str(tmp_path / name))
        counts.update({row.key: row.count for row in profile.key_averages()})
        assert "xla::execute" in profile.key_averages().table(row_limit=-1)

    counts = {}
    expected = Counter(span["name"] for span in spans_in(traced(tmp_path, work)))
    assert expected.keys() == every_span(backend)
    assert {key: counts[key] for key in expected} == expected
    exported = tmp_path / name
    assert Counter(span["name"] for span in spans_in(exported) if span["cat"] == "xla") == expected
    # The two clocks agree: each of PyTorch's own events is nearest to the step that it belongs to.
    steps = spans_in(exported, "train")
    for step, event in zip(steps, spans_in(exported, "aten::cos"), strict=True):
        assert step is min(steps, key=lambda span: max(span["ts"] - event["ts"], event["ts"] - end_of(span)))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_torch_profiler_with_a_schedule_has_only_its_active_steps():
    counts = []

    def count(profile):
        counts.append([event.name for event in profile.events()].count("xla::execute"))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=count) as profile:
        for _ in range(8):
            torch.ones(309).to("xla").cos().cpu()
            profile.step()
    assert counts == [2, 2]
