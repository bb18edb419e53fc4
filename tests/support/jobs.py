"""Running checks on every rank of a job, and what those checks share."""

import copy
import os
import re
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch import nn

import torch_xla.runtime as xr
from support import TESTS

STEPS, BATCH = 3, 24  # Any of 1, 2, 3, 4 and 8 ranks can share the batch.


def environment(**variables):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **{k: str(v) for k, v in variables.items()}}


def run_script(*arguments, launcher=(), **variables):
    """In a process of its own, since ranks cannot be forked from one that has used the device."""
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=900)


def checks_in(script):
    return re.findall(r"^def check_(\w+)", script.read_text(), re.MULTILINE)


def run_checks(namespace):
    """Those whose names hold $CHECKS, up to the first failure, after which the ranks would be out of step."""
    for name, check in list(namespace.items()):
        if name.startswith("check_") and os.environ.get("CHECKS", "") in name:
            check()
            os.write(1, f"rank {xr.global_ordinal()} passed {name.removeprefix('check_')}\n".encode())


def assert_passed(run, name, size):
    assert all(f"rank {rank} passed {name}\n" in run.stdout for rank in range(size)), run.stderr[-6000:]


def seeded(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fill(model, seed=0):
    """Does not use the global generator, which threads share."""
    for place, parameter in enumerate(model.parameters()):
        parameter.data = seeded(*parameter.shape, seed=100 * seed + place) / 2
    return model


def make_model(seed=0):
    layers = nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 7), nn.LayerNorm(7), nn.Linear(7, 5)
    return fill(nn.Sequential(*layers), seed)


def make_optimizer(model):
    """SGD, since Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


def batch(step, rank=0, size=1):
    images, labels = seeded(BATCH, 2, 4, 4, seed=step), seeded(BATCH, 5, seed=step).argmax(1)
    return images.chunk(size)[rank], labels.chunk(size)[rank]


def own_batches(steps=range(STEPS)):
    return [batch(step, xr.global_ordinal(), xr.world_size()) for step in steps]


def train(model, batches, update=lambda optimizer: optimizer.step(), optimizer=None):
    optimizer, device = optimizer or make_optimizer(model), next(model.parameters()).device
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        update(optimizer)
    return model


def assert_as_on_one_cpu(state, model=None, steps=STEPS, **options):
    expected = train(copy.deepcopy(model or make_model()), map(batch, range(steps)), **options)
    torch.testing.assert_close(dict(state), dict(expected.state_dict()), check_device=False)
