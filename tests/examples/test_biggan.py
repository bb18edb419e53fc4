"""The BigGAN example, and what the published ports of BigGAN to PyTorch/XLA do."""

import dataclasses
import re
import sys

import mnist_data
import pytest
import torch
import torch.nn.functional as F
import train_biggan
from biggan import data, networks, scores
from biggan.config import CONFIGS, QUICK
from PIL import Image
from support import jobs
from support.harness import assert_matches_cpu, count_compiles, no_fallback, randint, randn
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl

TINY = dataclasses.replace(CONFIGS["fashion"], **QUICK)


def write_images(folder, classes, each):
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for number in range(each):
            pixels = randint(0, 256, 20, 30, 3, dtype=torch.uint8).numpy()
            Image.fromarray(pixels).save(folder / str(label) / f"{number}.png")
    return folder


# ---- The script ----


def outcome(output, out):
    assert "Fallbacks: none" in output
    return output, torch.load(out / "checkpoint.pt")


def run(out, *arguments, **variables):
    """What the script printed, and its checkpoint."""
    result = jobs.run_script(train_biggan.__file__, "--out", out, *arguments, **variables)
    assert result.returncode == 0, result.stderr[-6000:]
    return outcome(result.stdout, out)


@pytest.fixture
def run_here(monkeypatch, capsys):
    """As `run`, but in this process, which keeps its programs."""

    def run(out, *arguments):
        monkeypatch.setattr(sys, "argv", ["train_biggan.py", *map(str, ["--out", out, *arguments])])
        met.clear_all()
        train_biggan.main()
        return outcome(capsys.readouterr().out, out)

    return run


def compiles_in(output):
    return int(re.search(r"Compiles: (\d+)", output)[1])


def scores_in(output, step):
    return [*map(float, re.search(rf"Step {step}: FID (\S+), Inception Score (\S+)", output).groups())]


def assert_identical(saved, expected):
    tensors = [(each["gan"], [state["state"] for state in each["optimizers"]]) for each in (saved, expected)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


needs_data = pytest.mark.skipif(not mnist_data.DEBIAN_FOLDER.is_dir(), reason="needs dataset-fashion-mnist")


@pytest.mark.examples
@needs_data
def test_trains_on_one_device_and_resumes_exactly(tmp_path, run_here):
    output, whole = run_here(tmp_path / "whole", "--quick", "--steps", 8, "--save-every", 3)
    assert 0 < compiles_in(output) <= 8
    grids = sorted((tmp_path / "whole").glob("*.png"))
    assert [grid.stem for grid in grids] == [f"samples-00000{step}" for step in (0, 3, 6, 8)]
    assert Image.open(grids[0]).size == (302, 302) and len({grid.read_bytes() for grid in grids}) == 4

    _, early = run_here(tmp_path / "parts", "--quick")
    for name, _ in train_biggan.BigGAN(TINY, 10).named_parameters():
        if not name.endswith("bias"):  # One that a batch norm follows has no gradient.
            assert not torch.equal(early["gan"][name], whole["gan"][name]), f"{name} does not learn"

    resumed_output, resumed = run_here(tmp_path / "parts", "--quick", "--steps", 8)
    assert "Resuming after step 4" in resumed_output and compiles_in(resumed_output) == 0
    assert_identical(resumed, whole)
    assert scores_in(resumed_output, 8) == scores_in(output, 8)
    assert (tmp_path / "parts" / grids[-1].name).read_bytes() == grids[-1].read_bytes()


# Compiling is most of these runs' time, and LLVM's optimizer most of that.
TWO_RANKS = {"CPU_NUM_DEVICES": 2, "XLA_FLAGS": "--xla_backend_optimization_level=0"}


@pytest.mark.examples
@needs_data
def test_threads_and_processes_take_the_same_step(tmp_path):
    """They round differently, which Adam magnifies near zero, so this compares gradients."""
    start = {"step": 3, "gan": train_biggan.BigGAN(TINY, 10).state_dict(), "optimizers": []}
    gradients, results = [], []
    for way, limit in ("processes", 10), ("threads", 30):
        (tmp_path / way).mkdir(), torch.save(start, tmp_path / way / "checkpoint.pt")
        output, saved = run(tmp_path / way, "--quick", "--parallel", way, **TWO_RANKS)
        assert saved["step"] == 4 and output.count("Step 4") == 1 and compiles_in(output) <= limit
        states = [optimizer["state"].values() for optimizer in saved["optimizers"]]
        gradients.append([torch.cat([each["exp_avg"].flatten() for each in state]) for state in states])
        results.append(scores_in(output, 4))
    for first, second in zip(*gradients, strict=True):
        assert (first - second).norm() < 0.01 * first.norm()
    assert results[0] == pytest.approx(results[1], rel=0.05)


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("way", ["threads", "processes"])
def test_several_ranks_resume_exactly(way, tmp_path):
    variables = {**TWO_RANKS, "LAZULI_DISK_CACHE_MIB": 100, "XLA_PERSISTENT_CACHE_PATH": tmp_path / "cache"}
    _, whole = run(tmp_path / "whole", "--quick", "--parallel", way, **variables)
    run(tmp_path / "parts", "--quick", "--parallel", way, "--steps", 2, **variables)
    assert_identical(run(tmp_path / "parts", "--quick", "--parallel", way, **variables)[1], whole)


@pytest.mark.slow
def test_the_imagenet_configuration_takes_a_step(tmp_path):
    folder = write_images(tmp_path / "images", classes=1000, each=1)
    options = "--config imagenet --steps 1 --batch 2 --score-images 20 --scorer resnet18.a1_in1k"
    output, saved = run(tmp_path, folder, *options.split())
    assert compiles_in(output) <= 10 and scores_in(output, 1) != scores_in(output, 0)
    assert Image.open(tmp_path / "samples-000001.png").size == (1302, 1302)
    assert all(tensor.isfinite().all() for tensor in saved["gan"].values())
    assert [optimizer["state"][0]["step"] for optimizer in saved["optimizers"]] == [1, 2]
    assert saved["gan"]["generator.blocks.3.attention.gain"] != 0
    (tmp_path / "checkpoint.pt").unlink()  # It is over 2 GB.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "Cannot read absent/train-images"),
        ("--config imagenet", "Give the folder"),
        ("--config imagenet absent", "Cannot read absent as a folder"),
        ("--config imagenet images/0", "Cannot read images/0 as a folder"),
        ("--config imagenet images", "A step needs 16 images, but there are only 4"),
        ("--config imagenet images --scorer nonesuch", "Cannot load the network nonesuch"),
        ("--config imagenet images --out cut", "cut/checkpoint.pt is damaged"),
        ("--config imagenet images --out other", "other/checkpoint.pt is damaged, or is of other networks"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_biggan.py", "--quick", *arguments.split()])
    write_images(tmp_path / "images", classes=2, each=2)
    (tmp_path / "other").mkdir(), (tmp_path / "cut").mkdir()
    torch.save({"gan": nn.Linear(2, 2).state_dict()}, "other/checkpoint.pt")
    (tmp_path / "cut/checkpoint.pt").write_bytes((tmp_path / "other/checkpoint.pt").read_bytes()[:-100])
    with pytest.raises(SystemExit, match=message):
        train_biggan.main()


# ---- Its parts ----


def test_an_image_folder_is_cropped_and_a_cut_image_is_named(tmp_path):
    dataset, classes = data.image_folder(write_images(tmp_path, classes=3, each=1), 16)
    image, label = dataset[2]
    assert (classes, label, image.shape) == (3, 2, (3, 16, 16)) and -1 <= image.min() < 0 < image.max() <= 1
    file = tmp_path / "1/0.png"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(OSError, match=re.escape(f"Cannot read {file} as an image")):
        dataset[1]


def test_each_epoch_is_shuffled_anew_and_a_batch_depends_only_on_its_number():
    def batches(numbers):
        return [batch.tolist() for (batch,) in data.loader(TensorDataset(torch.arange(13)), 4, numbers, 0)]

    series = batches(range(9))
    assert [len({*series[n], *series[n + 1], *series[n + 2]}) for n in (0, 3, 6)] == [12, 12, 12]
    assert series[:3] != series[3:6] and batches(range(1, 9, 2)) == series[1::2]


def test_the_imagenet_networks_have_the_published_sizes(monkeypatch):
    monkeypatch.setattr(networks, "normed", lambda layer: layer)  # It adds no parameter, and needs values.
    with torch.device("meta"):
        gan = train_biggan.BigGAN(CONFIGS["imagenet"], 1000)
    sizes = [sum(p.numel() for p in net.parameters()) for net in (gan.generator, gan.discriminator)]
    assert round(sum(sizes) / 1e6) == 158


@pytest.mark.examples
def test_the_networks_and_their_gradients_match_the_cpu():
    """In float64, where no ReLU can fall on different sides of zero."""
    gan = train_biggan.BigGAN(TINY, 3).double()
    generator, discriminator = gan.generator, gan.discriminator
    nn.init.ones_(discriminator.blocks[0].attention.gain)  # At zero it would hide the attention.
    noise, labels = generator.draw(4)
    assert_matches_cpu(lambda g, d, z, y: d(g(z, y), y), generator, discriminator, noise.double(), labels)


def test_the_scorer_reads_batches_as_timm_does_on_the_cpu():
    scorer, images = scores.Scorer("test_resnet", pretrained=False), randn(6, 1, 28, 28).tanh()
    pixels = F.interpolate(images.expand(-1, 3, -1, -1), scorer.size, mode="bilinear") / 2 + 0.5
    expected = scorer.network((pixels - scorer.mean) / scorer.std)
    classifier = torch.nn.Linear(scorer.network.num_features, 1000)
    classifier.load_state_dict(scorer.network.get_classifier().state_dict())
    with no_fallback(), count_compiles() as compiles:
        features, logits = scorer.to("xla").read(batch.to("xla") for batch in images.split(2))
    torch.testing.assert_close([logits, classifier(features)], [expected, expected], rtol=1e-4, atol=1e-4)
    assert compiles.count <= 1


@pytest.mark.slow
def test_the_default_scorer_runs_on_the_device():
    """With random weights."""
    scorer, images = scores.Scorer(CONFIGS["imagenet"].scorer, pretrained=False), randn(2, 3, 128, 128).tanh()
    expected = scorer.read([images])
    with no_fallback():
        actual = scorer.to("xla").read([images.to("xla")])
    assert [tensor.shape[1] for tensor in actual] == [2048, 1000]
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()


class Given(nn.Identity):
    """Makes torchmetrics take its input as the features."""

    def __init__(self, features):
        super().__init__()
        self.num_features = features.shape[1]


def assert_fid_as_torchmetrics(real, fake):
    metric = FrechetInceptionDistance(Given(real))
    metric.update(real.double(), real=True), metric.update(fake.double(), real=False)
    assert scores.frechet_distance(real, fake) == pytest.approx(metric.compute().item(), rel=1e-6)


def assert_inception_score_as_torchmetrics(logits):
    metric = InceptionScore(Given(logits))
    metric.update(logits.double())
    with torch.random.fork_rng(devices=[]):  # torchmetrics shuffles before it splits.
        shuffled = logits[torch.randperm(len(logits))]
    assert scores.inception_score(shuffled) == pytest.approx([x.item() for x in metric.compute()], rel=1e-9)


@pytest.mark.parametrize("count", [305, 25], ids=["full rank", "singular"])
def test_the_scores_match_torchmetrics(count):
    real, fake = (randn(count, 48) @ randn(48, 48) + shift for shift in (0, 1))
    assert_fid_as_torchmetrics(real, fake)
    assert_inception_score_as_torchmetrics(fake)


@pytest.mark.slow
@needs_data
def test_the_scores_match_torchmetrics_on_a_trained_networks_features():
    scorer, images = scores.Scorer("resnet18.a1_in1k").to("xla"), data.fashion_mnist(None, 28)[0][:384][0]
    with no_fallback():
        (real, _), (other, logits), (blurred, _) = (
            scorer.read(batch.to("xla") for batch in part.split(32))
            for part in (images[:128], images[128:256], F.avg_pool2d(images[256:], 5, 1, 2))
        )
    assert_fid_as_torchmetrics(real, blurred)
    assert_inception_score_as_torchmetrics(logits)
    assert scores.frechet_distance(real, other) < scores.frechet_distance(real, blurred)


# ---- The published ports ----


class PortedLayer(nn.Linear):
    """Its power iteration writes a buffer's whole slice inside `forward`."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.u, self.sigma = nn.Buffer(torch.randn(1, outputs)), nn.Buffer(torch.ones(1))

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight)
            u = F.normalize(v @ self.weight.T)
            self.u[:] = u
        sigma = (v @ self.weight.T @ u.T).squeeze()
        with torch.no_grad():
            self.sigma[:] = sigma
        return F.linear(x.type(self.weight.type()), self.weight / sigma, self.bias)


def train_as_the_ports_do(device):
    """Returns the final state, and the number of compiles in each step."""
    torch.manual_seed(0)
    g, d, average = (PortedLayer(*sizes).to(device) for sizes in [(4, 9), (64, 1), (4, 9)])
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1, momentum=0.5) for layer in (g, d)]
    source, target, counts = g.state_dict(), average.state_dict(), []  # Taken once: they must stay aliases.
    for step in range(6):
        with count_compiles() as compiles:
            for optimizer, sign in zip(optimizers, (-1, 1), strict=True):
                optimizer.zero_grad()
                noise = randn(3, 4, dtype=torch.float64, seed=step).to(device)
                images = F.interpolate(g(noise).view(3, 1, 3, 3), scale_factor=2)
                images = F.interpolate(images, size=(8, 8), mode="bilinear", align_corners=True)
                (sign * d(images.flatten(1)).tanh().mean()).backward()
                g.weight.grad.data += 0.01 * (g.weight @ g.weight.T @ g.weight).detach()
                xm.optimizer_step(optimizer, barrier=True)
            decay = step / (step + 1.5)
            for key in source:
                target[key].data.copy_(target[key].data * decay + source[key].data * (1 - decay))
            xm.rendezvous("step")
            torch_xla.sync()
        counts.append(compiles.count)
    return [layer.state_dict() for layer in (g, d, average)], counts


def test_the_ports_model_code_matches_the_cpu():
    with no_fallback():
        state, compiles = train_as_the_ports_do(xm.xla_device(devkind="TPU"))
    torch.testing.assert_close(state, train_as_the_ports_do("cpu")[0], check_device=False)
    assert compiles[3:] == [0, 0, 0]


def test_the_ports_refill_their_noise_and_labels_in_place():
    noise, labels = torch.empty(500, 8, device="xla"), torch.empty(500, dtype=torch.int64, device="xla")

    def refill():
        noise.normal_(1, 2), labels.random_(0, 10)
        return noise.cpu(), labels.cpu()

    torch_xla.sync()
    with no_fallback():
        first = refill()
        with count_compiles() as compiles:
            second = refill()
    assert compiles.count == 0 and not any(map(torch.equal, first, second))
    assert [second[0].mean(), second[0].std()] == pytest.approx([1, 2], abs=0.2)
    assert second[1].unique().tolist() == list(range(10))


def test_the_ports_patch_the_length_of_a_loader(monkeypatch):
    monkeypatch.setattr(pl.PerDeviceLoader, "__len__", lambda self: len(self._loader._loader))
    loader = pl.ParallelLoader(torch.arange(6).split(2), ["xla"]).per_device_loader("xla")
    assert len(loader) == 3 and [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]
