"""Small learners over made-up data, and what the fastai tests compare."""

import numpy as np
import torch
from fastai.vision import all as fa
from support import jobs
from torch import nn

import torch_xla.debug.metrics as met

# No batch size or number of ranks in these tests divides the validation set.
TRAIN, VALID, BATCH = 48, 25, 12


class PredictedOnes(fa.Metric):
    """Counts by itself, as fastai's Dice does, and never asks the Learner to gather."""

    value = 0

    def reset(self):
        self.value = 0

    def accumulate(self, learn):
        self.value += (learn.pred.argmax(1) == 1).sum().item()


def samples(start, stop):
    images = jobs.seeded(200, 2, 4, 4, seed=0)
    labels = images[:, 0, :, 0].argmax(1)
    return list(zip(images[start:stop], labels[start:stop], strict=True))


def loaders(batch=BATCH, train=TRAIN, valid=VALID, **options):
    sets = samples(0, train), samples(100, 100 + valid)
    return fa.DataLoaders(*(fa.DataLoader(data, batch, **options) for data in sets), device="cpu")


def small(dls=None, model=None, **options):
    """SGD, since Adam would hide a gradient of the wrong scale."""
    defaults = {
        "loss_func": fa.CrossEntropyLossFlat(),
        "opt_func": fa.partial(fa.SGD, mom=0.9),
        "lr": 0.1,
        "metrics": [fa.accuracy, fa.F1Score(average="macro"), PredictedOnes()],
    }
    return fa.Learner(dls or loaders(), model or jobs.make_model(), **defaults | options)


def with_batch_norm(seed=0):
    return nn.Sequential(nn.BatchNorm2d(2), jobs.make_model(seed))


def write_pictures(folder, count=40):
    """Noise that is redder in one class and bluer in the other."""
    generator = np.random.default_rng(0)
    for index in range(count):
        pixels = generator.integers(0, 128, (32, 32, 3), dtype=np.uint8)
        pixels[..., index % 2 * 2] += 100
        path = folder / ("train" if index < count - 8 else "valid") / ("red", "blue")[index % 2]
        path.mkdir(parents=True, exist_ok=True)
        fa.Image.fromarray(pixels).save(path / f"{index}.png")
    return folder


def pictures(folder, batch=8, **options):
    return fa.ImageDataLoaders.from_folder(folder, bs=batch, **{"num_workers": 0} | options)


def tiny_vision_learner(dls, **options):
    """Its architecture is a lambda, so that an export does not refer to this module."""
    body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    return fa.vision_learner(dls, lambda **_: body, pretrained=False, metrics=fa.accuracy, **options)


def compiles():
    return (met.metric_data("CompileTime") or [0])[0]


def assert_same(learn, expected, **tolerances):
    """In weights, and in all that the last fit or validation logged."""
    assert all(parameter.is_xla for parameter in learn.model.parameters())
    for part in (lambda x: dict(x.model.state_dict()), lambda x: np.array(x.recorder.values, np.float32)):
        torch.testing.assert_close(part(learn), part(expected), check_device=False, **tolerances)
    assert not met.executed_fallback_ops()
