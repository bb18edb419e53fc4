"""`lazuli profile`. In each script one cause far outweighs the others, so load does not change a verdict."""

import base64
import hashlib
import json
import runpy
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import torch_xla
from lazuli.profiling import analysis, command, files, wording
from lazuli.profiling.sampler import Sample
from lazuli.profiling.spans import Span, Timeline

IMPORTS = "import time, torch, torch_xla, torch_xla.debug.profiler as xp\n"
COMPILING = """
for size in range(401, 409):
    x = torch.ones(size).to("xla")
    y = torch.fft.rfft(x)  # guilty
    torch_xla.sync()
"""
HOST = """
x = torch.ones(410).to("xla")
for _ in range(5):
    x = x.sin()
    time.sleep(0.06)  # guilty
    torch_xla.sync()
"""
INPUT = """
def slowly(samples):
    time.sleep(0.06)
    return torch.stack(samples)

loader = torch.utils.data.DataLoader(torch.ones(5, 411), collate_fn=slowly)
for batch in {batches}:  # guilty
    y = batch.to("xla").sin()
    torch_xla.sync()
"""
DEVICE = """
x = torch.eye(1024).to("xla")
for _ in range(6):
    y = x.sin()
    y = y @ x @ x  # guilty
    y.sum().item()
"""
DEVICE_LOADER = "from torch_xla.distributed.parallel_loader import MpDeviceLoader"


class Page(HTMLParser):
    """What a browser makes of the page."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.scripts = [], "", []
        self.feed(path.read_text(encoding="utf-8"))
        self.data = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem != "style":
            self.text += data


@pytest.fixture
def profile(tmp_path, monkeypatch, capfd):
    """Profiles a script in this process, since importing torch is slow. Returns what is printed."""
    monkeypatch.chdir(tmp_path)

    def run(source, name="train.py", page="page.html", warm=False):
        script = tmp_path / name
        script.write_text(IMPORTS + source)
        if warm:
            runpy.run_path(str(script))
        torch_xla.sync(wait=True)
        session = command._Profile(name, tmp_path / page, None)
        session.start()
        try:
            runpy.run_path(str(script))
        finally:
            session.report()
        return capfd.readouterr().out

    return run


def lazuli(folder, *arguments):
    return subprocess.run(
        [Path(sys.executable).with_name("lazuli"), *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


# ---- Verdicts ----


@pytest.mark.parametrize(
    ("source", "verdict", "words"),
    [
        pytest.param(
            COMPILING,
            "compiling",
            "aten::_fft_r2c reads float32[408], which was float32[40",
            marks=pytest.mark.backends("xla"),
        ),
        (HOST, "the host", "by sampling"),
        (INPUT.format(batches="loader"), "input", "More DataLoader workers"),
        (DEVICE_LOADER + INPUT.format(batches="MpDeviceLoader(loader, 'xla')"), "input", "next batch"),
        (DEVICE, "the device", "aten::mm"),
    ],
    ids=["compiling", "host", "input", "device_loader", "device"],
)
def test_the_verdict_and_the_line_responsible(profile, tmp_path, source, verdict, words):
    source = source.replace("411", "412") if "Mp" in source else source
    printed = profile(source, warm=verdict != "compiling")
    ((number, guilty),) = [(n, line) for n, line in enumerate(source.splitlines(), 2) if "# guilty" in line]
    heading, first_section = printed.strip().split("\n\n")[:2]
    assert heading.startswith(f"lazuli: Bound by {verdict}:"), printed
    assert first_section.splitlines()[1].endswith(f" train.py:{number}  {guilty.strip()}"), printed
    assert words in first_section
    text = Page(tmp_path / "page.html").text
    assert f"Bound by {verdict}" in text and f"train.py:{number} {guilty.strip()}" in text and words in text


def analyze(*spans, samples=(), dropped=0):
    timeline = Timeline(0, 1000, [Span(kind, start, end, 1) for kind, start, end in spans], dropped=dropped)
    return analysis.analyze(timeline, {1: list(samples)})


def test_each_moment_has_one_cause():
    found = analyze(
        ("record", 5, 10),
        ("compile", 10, 50),
        ("input", 60, 90),
        ("wait", 70, 80),  # A loader that reads from the device.
        ("record", 90, 95),
        ("wait", 95, 110),
        samples=[Sample(20, 1, "waiting.py:1"), Sample(55, 2, "a.py:1"), Sample(92, 1, "b.py:1")],
    )
    assert [dict(step.times) for step in found.run.steps] == [
        {"compile": 40, "host": 10, "input": 20, "device": 10},
        {"host": 5, "device": 15},
    ]
    assert [(finding.line, finding.time) for finding in found.findings["host"]] == [
        ("a.py:1", 10),
        ("b.py:1", 5),
    ]


def test_the_steps_that_compiled_nothing_have_a_verdict_of_their_own():
    steady = [
        span for at in (500, 600, 700) for span in (("record", at, at + 10), ("wait", at + 10, at + 100))
    ]
    found = analyze(
        ("record", 0, 10), ("compile", 10, 500), *steady, ("record", 800, 810), ("compile", 810, 900)
    )
    assert wording.verdict(found) == "Bound by compiling"
    assert "The 3 steps that compiled nothing" in wording.remarks(found)[1]
    assert "bound by the device (90%)" in wording.remarks(found)[1]


def test_time_whose_spans_were_dropped_is_not_blamed_on_the_host():
    found = analyze(("record", 0, 10), ("wait", 10, 90), ("record", 90, 100), ("input", 990, 999), dropped=7)
    assert found.run.bound == "device" and "7 later spans are missing" in wording.remarks(found)[-1]


# ---- The page ----


def test_the_page_stands_alone_and_the_users_names_stay_text(profile, tmp_path):
    markup = "</script><!--<script><img src=x onerror=alert(1)>&amp;$style"
    name = "<img src=x>&lt;.py"
    source = f"""
x = torch.ones(413).to("xla")
for _ in range(3):
    with xp.StepTrace({markup!r}, note={markup!r}):
        x.sin().cpu()  # {markup}
"""
    profile(source, name)
    page = Page(tmp_path / "page.html")
    assert f"Lazuli profile of {name}" in page.text and f"{name}:6" in page.text and markup in page.text
    assert {markup, f"note: {markup}"} <= set(page.data["texts"])
    assert len(page.data["steps"]) == 3 and len(page.scripts) == 2
    for tag, attributes in page.elements:
        assert tag != "img" and not {"src", "href", "onerror"} & attributes.keys()
    # A browser runs the script only if this matches, and fetches nothing.
    (policy,) = [attributes["content"] for _, attributes in page.elements if "http-equiv" in attributes]
    digest = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    assert policy.startswith("default-src 'none';") and f"'sha256-{digest}'" in policy


def test_a_folder_that_goes_during_the_run_costs_only_the_page(profile, tmp_path):
    (tmp_path / "out").mkdir()
    source = "import os; os.rmdir('out'); torch.ones(414).to('xla').sin().cpu()"
    printed = profile(source, page="out/page.html")
    assert "Bound by" in printed
    assert f"could not be written to {tmp_path}/out/page.html: No such file or directory" in printed


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError("no space")

    (page := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        files.write(page, b"new")
    assert list(tmp_path.iterdir()) == [page] and page.read_text() == "old"


# ---- The command ----


def test_a_script_runs_as_under_python_and_is_profiled_up_to_its_error(tmp_path):
    (tmp_path / "sibling.py").write_text("STEPS = 4")
    (tmp_path / "train.py").write_text(
        "import os, sys, sibling\n"
        "print(__name__, sys.argv, 'torch' in sys.modules)\n"
        "import torch, torch_xla\n"
        "os.mkdir('elsewhere'), os.chdir('elsewhere')\n"
        "for _ in range(sibling.STEPS):\n"
        "    torch.ones(2).to('xla').sin().cpu()\n"
        "raise ValueError('no more data')\n"
    )
    result = lazuli(tmp_path, "profile", "--trace", "trace.json", "train.py", "-o", "--", "x")
    assert result.returncode == 1
    assert result.stdout.startswith("__main__ ['train.py', '-o', '--', 'x'] False\n")
    assert "lazuli: Bound by" in result.stdout and "4 steps took" in result.stdout
    assert result.stderr.endswith("ValueError: no more data\n") and result.stderr.count('File "') == 1
    assert len(Page(tmp_path / "lazuli-profile.html").data["steps"]) == 4
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("xla::execute") == 4


@pytest.mark.parametrize(
    ("arguments", "source", "status", "message"),
    [
        ([], "", 2, "name the script to run"),
        (["absent.py"], "", 2, "cannot read absent.py: No such file or directory"),
        (["-o", "absent/page.html", "train.py"], "", 2, "absent/page.html: there is no folder absent"),
        (["--trace", ".", "train.py"], "", 2, "cannot write .: it is a folder"),
        (["-o", "train.py", "train.py"], "", 2, "cannot write train.py: it is the script"),
        (["-o", "long" * 99, "train.py"], "", 2, "File name too long"),
        (["-o", "same", "--trace", "./same", "train.py"], "", 2, "the page and the trace are both same"),
        (["train.py"], "def (", 1, "SyntaxError"),
        (["train.py"], "1 / 0", 1, "ZeroDivisionError"),
        (["train.py"], "raise SystemExit(3)", 3, "ran no step on the xla device"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, arguments, source, status, message):
    (script := tmp_path / "train.py").write_text(source)
    result = lazuli(tmp_path, "profile", *arguments)
    assert result.returncode == status and message in result.stdout + result.stderr
    assert list(tmp_path.iterdir()) == [script] and script.read_text() == source
