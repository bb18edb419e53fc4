"""The C examples, built as a user would: against an installed liblazuli, and run with no Python near."""

import importlib.metadata
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import CHECKOUT
from torchvision.models import resnet18
from torchvision.transforms.v2 import functional as transforms

pytestmark = [pytest.mark.install, pytest.mark.xdist_group(__name__)]  # Its tests share one build.

EXAMPLES = CHECKOUT / "examples/c"
CMAKE = Path(sys.executable).with_name("cmake")
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*command, **environment):
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True, timeout=1800)


def run_example(*command, **environment):
    """With no other variable, so it finds its library and its plugin by itself."""
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("liblazuli")
    run(CMAKE, "-S", CHECKOUT, "-B", folder / "build", f"-DPython_EXECUTABLE={sys.executable}")
    run(CMAKE, "--build", folder / "build", "--parallel", str(len(os.sched_getaffinity(0))))
    run(CMAKE, "--install", folder / "build", "--prefix", folder / "installed")
    # Nothing may depend on where it was built, or first installed.
    (folder / "build").rename(folder / "gone")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module", params=["cmake", "pkg-config"])
def built(request, prefix, tmp_path_factory):
    """A folder with both examples."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "cmake":
        run(CMAKE, "-S", EXAMPLES, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
        run(CMAKE, "--build", folder)
        return folder

    def ask(*options):
        search = str(next(prefix.rglob("lazuli.pc")).parent)
        return shlex.split(run("pkg-config", *options, "lazuli", PKG_CONFIG_PATH=search))

    assert ask("--modversion") == [importlib.metadata.version("lazuli-xla")]
    flags = [*ask("--cflags", "--libs"), f"-Wl,-rpath,{ask('--variable=libdir')[0]}"]
    for source in EXAMPLES.glob("*.c"):
        run("cc", *STRICT, source, *flags, "-o", folder / source.stem)
    return folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A folder with an export and a picture, and PyTorch's chances for that picture."""
    folder = tmp_path_factory.mktemp("resnet")
    torch.manual_seed(0)
    network = resnet18().eval()
    safetensors.torch.save_model(network, folder / "weights.safetensors")
    script = EXAMPLES / "export_resnet.py"
    run(sys.executable, script, folder / "export", "--weights", folder / "weights.safetensors")

    patches = Image.fromarray(torch.randint(256, (5, 7, 3), dtype=torch.uint8).numpy())
    picture = patches.resize((224, 224))
    picture.save(folder / "picture.ppm")
    scaled = transforms.to_dtype(transforms.to_image(picture), scale=True)
    with torch.no_grad():
        logits = network(transforms.normalize(scaled, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None])
    return folder, logits[0].softmax(0)


def assert_fits_a_line(program):
    xs, ys = [-1.5, 0, 0.5, 2, 3], [4, 1.25, 0.5, -3, -4.5]
    done = run_example(program, *(f"{x},{y}" for x, y in zip(xs, ys, strict=True)))
    assert (done.returncode, done.stderr) == (0, "")
    printed = {name: float(value) for name, value in map(str.split, done.stdout.splitlines())}
    slope, intercept = np.polyfit(xs, ys, 1)
    assert printed == pytest.approx(
        {"slope": slope, "intercept": intercept, "steps": 500, "compiles": 1}, 1e-5
    )


def test_a_graph_is_built_and_run(built):
    assert_fits_a_line(built / "fit_line")


def test_the_wheels_library_serves_too(tmp_path):
    native = importlib.metadata.distribution("lazuli-xla").locate_file("lazuli/native")
    flags = [f"-I{native}", f"-L{native}", "-llazuli", f"-Wl,-rpath,{native}"]
    run("cc", EXAMPLES / "fit_line.c", *flags, "-o", tmp_path / "fit_line")
    assert_fits_a_line(tmp_path / "fit_line")


def test_an_exported_resnet_runs_without_python(built, resnet, prefix):
    folder, chances = resnet
    done = run_example(built / "run_resnet", folder / "export", folder / "picture.ppm", LD_DEBUG="files")
    assert done.returncode == 0, done.stderr
    _, classes, found = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert list(map(int, classes)) == chances.topk(5).indices.tolist()
    assert list(map(float, found)) == pytest.approx(chances.topk(5).values.tolist(), rel=1e-4)

    loaded = {Path(line.split()[-1]) for line in done.stderr.splitlines() if "calling init" in line}
    assert next(prefix.rglob("xla_cpu_pjrt.so")) in loaded
    assert not [path for path in loaded if path.name.startswith(("libpython", "libtorch", "libc10"))]


def test_bad_input_is_named(built, resnet, tmp_path):
    export, picture = resnet[0] / "export", resnet[0] / "picture.ppm"
    for path in (*export.iterdir(), picture):
        with path.open("rb") as file:
            (tmp_path / path.name).write_bytes(file.read(100_000 if path.suffix != ".mlir" else -1))
    for command, environment, message in (
        (["run_resnet", tmp_path, picture], {}, ".safetensors: it is cut short"),
        (["run_resnet", export, tmp_path / picture.name], {}, "picture.ppm: it is cut short"),
        (["run_resnet", CHECKOUT / "tests/exports/version1", picture], {}, "does not take a picture"),
        (["fit_line", "0,1", "2;3"], {}, "2;3: a point is two numbers"),
        (["fit_line", "0,1", "2,3"], {"PJRT_LIBRARY_PATH": tmp_path / "absent.so"}, "absent.so"),
    ):
        done = run_example(built / command[0], *command[1:], **environment)
        assert (done.returncode, done.stdout) == (1, "") and message in done.stderr
