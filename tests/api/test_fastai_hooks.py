"""What Lazuli does for fastai that needs no fastai. `make test-fastai` runs the real one."""

import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from support import jobs
from torch.utils.data import DataLoader, TensorDataset

import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
from torch_xla._fastai import patches

pytestmark = pytest.mark.backends("executor")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """The file of a package called fastai that has only a Learner."""
    (tmp_path / "fastai").mkdir()
    (tmp_path / "fastai/__init__.py").touch()
    (tmp_path / "fastai/learner.py").write_text("class Learner: pass")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "fastai/learner.py"
    for name in ("fastai", "fastai.learner"):
        sys.modules.pop(name, None)


def test_the_methods_appear_when_fastai_is_imported_later(stand_in):
    assert "fastai" not in sys.modules
    assert importlib.util.find_spec("fastai.learner").origin == str(stand_in)
    module = importlib.import_module("fastai.learner")
    assert module.Learner.to_xla is module.Learner.to_tpu_distributed is patches.to_xla
    assert type(module.__loader__) is importlib.machinery.SourceFileLoader
    assert importlib.reload(module).Learner.to_xla is patches.to_xla


def test_the_methods_appear_when_fastai_came_first_and_a_scripts_own_stay(stand_in):
    script = """
from fastai.learner import Learner
Learner.to_tpu_distributed = len
import torch_xla
print(Learner.to_xla.__name__, Learner.to_tpu_distributed.__name__)
"""
    run = jobs.run_script("-c", script, PYTHONPATH=stand_in.parents[1])
    assert run.stdout == "to_xla len\n", run.stderr


class WrappedOptimizer:
    """Like fastai 1's: no torch optimizer, it decays the weights itself and passes on other attributes."""

    def __init__(self, inner):
        self.opt = inner

    def __getattr__(self, name):
        return getattr(self.opt, name, None)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)
        self.opt.step()


def test_the_calls_of_a_fastai_1_callback(monkeypatch):
    monkeypatch.setattr(pl.PerDeviceLoader, "__len__", lambda self: len(self._loader._loader))
    images, labels = zip(*map(jobs.batch, range(jobs.STEPS)), strict=True)
    loader = DataLoader(TensorDataset(torch.cat(images), torch.cat(labels)), jobs.BATCH)
    device = xm.xla_device()
    model, expected = jobs.make_model(), jobs.make_model()
    optimizer, on_cpu = (WrappedOptimizer(jobs.make_optimizer(each)) for each in (model, expected))
    model.to(device)  # The callback begins after the optimizer has been made.
    for _ in range(2):
        batches = pl.ParallelLoader(loader, [device]).per_device_loader(device)
        batches.dataset = loader.dataset
        assert len(batches) == jobs.STEPS
        for inputs, targets in batches:
            F.cross_entropy(model(inputs), targets).backward()
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
        jobs.train(expected, loader, optimizer=on_cpu)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False)
