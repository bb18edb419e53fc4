"""Whole steps and collectives. An optimizer's first step makes its state, so a training runs for two."""

import functools
import random

import torch
import torch.nn.functional as F
import workloads
import workloads_large
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from lazuli import _native, device_collectives
from lazuli.device_collectives import Collective, Kind
from lazuli.offline.programs import Run
from lazuli.ranks.collectives import REDUCTIONS


def _repeat(step, count=2):
    for _ in range(count):
        kept = step()  # noqa: F841  Or it would not be computed.
        torch_xla.sync(wait=True)


def _workload(make):
    _repeat(make(lambda thing: thing.to("xla"), lambda model: model))


def _large_workload(make):
    """Its steps would take a CPU minutes, and no value decides what they record."""
    _native.core().lz_offline_set_run(Run.NOTHING)
    _workload(make)
    _native.core().lz_offline_set_run(Run.OWN_FORM)


def _biggan():
    from biggan.config import CONFIGS
    from train_biggan import BigGAN

    config = CONFIGS["fashion"]
    gan = BigGAN(config, classes=10).to("xla")
    optimizers = gan.make_optimizers()
    images = torch.randn(config.batch, config.colors, config.size, config.size).to("xla")
    labels = torch.randint(10, (config.batch,)).to("xla")
    _repeat(lambda: gan.take_step(1, images, labels, *optimizers))


def _cutmix():
    """Long enough for the box to be seen to move, after which it is an input."""
    import cutmix
    import torchvision

    model = torchvision.models.resnet18(num_classes=cutmix.CLASSES).to("xla")
    optimizer, rng = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9), random.Random(0)
    batch = torch.randn(16, 3, 64, 64), torch.randint(cutmix.CLASSES, (16,))
    _repeat(lambda: cutmix.train_step(model, optimizer, *batch, rng, probability=1), count=6)


def _sharded():
    xr.use_spmd()
    count = xr.global_runtime_device_count()
    columns = 2 if count % 2 == 0 else 1
    mesh = xs.Mesh(range(count), (count // columns, columns), ("data", "model"))
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64), nn.Dropout(), nn.Linear(64, 10)
    model = nn.Sequential(*layers).to("xla")
    xs.mark_sharding(model[3].weight, mesh, ("model", None))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        images, labels = torch.randn(8 * count, 3, 8, 8).to("xla"), torch.randint(10, (8 * count,)).to("xla")
        xs.mark_sharding(images, mesh, ("data", None, None, None))
        xs.mark_sharding(labels, mesh, ("data",))
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    _repeat(step)


def _collective(kind, dtype):
    devices = torch_xla.devices()
    tensors = [torch.ones(len(devices), 8, dtype=dtype).to(device) for device in devices]
    reductions = REDUCTIONS[: 2 if dtype.is_complex else 4 if dtype.is_floating_point else None]
    positions = {Kind.BROADCAST: [0], Kind.PERMUTE: [0, len(devices) - 1]}.get(kind, [])
    for reduction in reductions if kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER) else [""]:
        device_collectives.run(Collective(kind, reduction, positions), tensors)


def models():
    tasks = {
        f"workload {name}": functools.partial(run, make)
        for run, module in ((_workload, workloads), (_large_workload, workloads_large))
        for name, make in module.WORKLOADS.items()
    }
    return {**tasks, "workload biggan": _biggan, "workload cutmix": _cutmix}


def across_devices(dtypes):
    collectives = {
        f"collective {kind.name.lower()} {dtype}": functools.partial(_collective, kind, getattr(torch, dtype))
        for kind in Kind
        for dtype in dtypes
    }
    return {**collectives, "sharded step": _sharded}
