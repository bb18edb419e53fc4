"""What a newcomer reads and is told to run: the manual's links and examples, the notebook, the Dockerfile."""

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
from lazuli import _torch_releases

README, DOCS = CHECKOUT / "README.md", CHECKOUT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page.name, str(file), anchor)
        for page in (README, CHECKOUT / "CHANGELOG.md", CHECKOUT / "examples" / "starter.ipynb", *PAGES)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert PAGES and set(PAGES) <= {file for file, _ in links(README)}


def test_the_pages_that_the_code_names_exist():
    folders = "adapter", "bench", "examples", "include", "python", "src", "tests"
    kinds = ".c", ".cpp", ".h", ".py", ".txt"
    files = [file for name in folders for file in (CHECKOUT / name).rglob("*") if file.suffix in kinds]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [page for page in named if not (CHECKOUT / page).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        (README, ["The capital of France is Paris."]),
        (DOCS / "hugging-face.md", ["is Paris."] * 3 + ["xla:0"]),
    ],
    ids=["README", "hugging-face"],
)
def test_the_examples_with_pretrained_models_run(page, printed, tmp_path):
    command = [sys.executable, "-c", "\n".join(python_blocks(page))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert re.search(".*".join(map(re.escape, printed)), done.stdout, re.DOTALL), done.stdout
    assert "FallbackWarning" not in done.stderr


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
    source = python_blocks(DOCS / "steps.md")[0]
    model, data = torch.nn.Linear(4, 2).to("xla"), TensorDataset(torch.randn(700, 4), torch.arange(700) % 2)
    names = {"torch": torch, "DataLoader": DataLoader, "loss_fn": torch.nn.functional.cross_entropy}
    torch_xla.sync(), met.clear_all()
    exec(source, names | {"model": model, "data": data, "optimizer": torch.optim.SGD(model.parameters())})
    assert 0.5 < float(capsys.readouterr().out) < 1.5
    assert met.metric_data("CompileTime")[0] <= 3 and met.metric_data("TransferFromDeviceTime")[0] == 1
