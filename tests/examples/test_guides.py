"""What a newcomer is told to run: the notebook, the guides' examples, and the Dockerfile."""

import re
import subprocess
import sys

import nbformat
import pytest
import torch
from support import CHECKOUT
from support.example_runs import accuracy, assert_stayed_on_the_device, stripes, write_idx
from torch.utils.data import DataLoader, TensorDataset

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
from lazuli import _torch_releases


def test_the_starter_notebook_trains_and_saves(tmp_path, monkeypatch, capsys):
    notebook = nbformat.read(CHECKOUT / "examples" / "starter.ipynb", as_version=4)
    nbformat.validate(notebook)
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, cell.id, "exec"), names)
    output = capsys.readouterr().out
    assert "stablehlo.dot_general" in output and accuracy(output) > 95
    assert_stayed_on_the_device(output, most_compiles=3)
    assert float(re.search(r"Largest difference: (\S+)", output)[1]) < 1e-4
    assert met.metric_data("ExecuteTime")[0] >= 300


@pytest.mark.examples
@pytest.mark.backends("xla")
def test_the_profile_of_mnist_names_the_slow_lines_and_the_cure_keeps_the_loss(tmp_path):
    for split in "train", "t10k":
        write_idx(tmp_path, split, stripes([0, 1] * 200, colours=1), [0, 1] * 200)

    def profile(*options):
        script = CHECKOUT / "examples" / "profile_mnist.py"
        command = [sys.executable, "-m", "lazuli", "profile", script, tmp_path, "--steps", "6", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=True)
        sections = {part.partition(".")[0]: part for part in done.stdout.split("\n\n")}
        return float(re.search(r"Mean loss: (\S+)", done.stdout)[1]), sections

    (slow_loss, slow), (mended_loss, mended) = profile(), profile("--mended")
    assert "losses[is_hard]" in slow["Fallbacks"] and "loss.item()" in slow["Syncs"]
    # Only the three slowest of the four compiles are listed, and two of the four are for a new size.
    assert "losses[is_hard]" in slow["Compiling"] and "aten::mean reads float32[" in slow["Compiling"]
    assert re.search(r"becomes an input of the program|sizes that change are inputs", slow["Compiling"])
    assert "Fallbacks" not in mended and "loss.item()" not in mended.get("Syncs", "")
    assert "Unlike in program" not in mended["Compiling"]
    assert mended_loss == pytest.approx(slow_loss, abs=2e-4)


def test_the_dockerfile_copies_what_a_build_needs():
    """No engine is needed for this. test_install.py shows that the same files are enough."""
    lines = (CHECKOUT / "Dockerfile").read_text().splitlines()
    copied = {source for line in lines if line.startswith("COPY") for source in line.split()[1:-1]}
    allowed = {line[1:] for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[0] == "!"}
    assert copied == allowed and all((CHECKOUT / source).exists() for source in copied)
    assert copied >= {"adapter", "cmake", "include", "python", "src", "CMakeLists.txt", "pyproject.toml"}


def test_the_dockerfile_installs_the_newest_torch_that_was_tested():
    newest = "{}.{}".format(*_torch_releases.NEWEST_TESTED)
    assert f"ARG TORCH=torch=={newest}.*\n" in (CHECKOUT / "Dockerfile").read_text()


def test_the_loop_of_the_guide_settles_and_reads_once(capsys):
    source = re.search(
        r"```python\n(.*?)```", (CHECKOUT / "docs" / "fast-programs.md").read_text(), re.DOTALL
    )[1]
    model, data = torch.nn.Linear(4, 2).to("xla"), TensorDataset(torch.randn(700, 4), torch.arange(700) % 2)
    names = {"torch": torch, "pl": pl, "DataLoader": DataLoader, "loss_fn": torch.nn.functional.cross_entropy}
    torch_xla.sync(), met.clear_all()
    exec(source, names | {"model": model, "data": data, "optimizer": torch.optim.SGD(model.parameters())})
    assert 0.5 < float(capsys.readouterr().out) < 1.5
    assert met.metric_data("CompileTime")[0] <= 3 and met.metric_data("TransferFromDeviceTime")[0] == 1
