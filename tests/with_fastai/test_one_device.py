"""`learn.to_xla()` in one process, against the same learner on the CPU."""

import learners
import pytest
import torch
from fastai.vision import all as fa
from learners import assert_same, compiles, small
from support import jobs

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    met.clear_all()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return learners.write_pictures(tmp_path_factory.mktemp("pictures"))


def on_both(make, run):
    results = []
    for move in (fa.Learner.to_xla, fa.noop):
        fa.set_seed(0)
        results.append(move(make()))
        run(results[-1])
    return results


ADAM = fa.partial(fa.Adam, eps=1e-3)
TORCH_ADAM = fa.partial(fa.OptimWrapper, opt=torch.optim.AdamW, eps=1e-3)
LOOKAHEAD = lambda parameters, lr: fa.Lookahead(ADAM(parameters, lr), k=3)  # noqa: E731


@pytest.mark.backends("executor", "xla")
def test_one_cycle_matches_the_cpu_and_stops_compiling():
    counts = []
    note = fa.Callback(after_epoch=lambda _: counts.append(compiles()))
    make = lambda: small(model=learners.with_batch_norm(), opt_func=ADAM)  # noqa: E731
    assert_same(*on_both(make, lambda learn: learn.fit_one_cycle(4, 0.01, cbs=note)), atol=1e-4, rtol=1e-4)
    assert counts[1] == counts[3] <= 16


@pytest.mark.parametrize("optimizer", [ADAM, TORCH_ADAM, LOOKAHEAD], ids=["fastai", "torch", "lookahead"])
def test_training_that_began_on_the_cpu_carries_on(optimizer):
    def make():
        learn = small(opt_func=optimizer, lr=0.01, metrics=None)
        learn.fit(1)
        return learn

    assert_same(*on_both(make, lambda learn: learn.fit(1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mix", [fa.MixUp, fa.CutMix])
def test_mixing_callbacks(mix):
    assert_same(*on_both(lambda: small(cbs=mix()), lambda learn: learn.fit(2)), atol=1e-4, rtol=1e-4)


def test_a_second_call_adds_nothing_and_steps_end_without_a_recorder():
    ran = []
    closure = fa.Callback(before_batch=lambda self: xm.add_step_closure(ran.append, (self.iter,)))
    learn = small(default_cbs=False, cbs=[fa.TrainEvalCallback, closure])
    assert learn.to_xla().to_tpu_distributed() is learn and len(learn.cbs) == 3
    learn.fit(1)
    assert ran == [0, 1, 2, 3, 0, 1, 2]


def test_bad_requests_leave_the_learner_on_the_cpu(monkeypatch):
    learn = small()
    with pytest.raises(ValueError, match="xla"):
        learn.to_xla("cpu")
    monkeypatch.setattr(fa.defaults, "use_cuda", False)
    with pytest.raises(RuntimeError, match="default_device"):
        learn.to_xla()
    assert next(learn.model.parameters()).is_cpu and learn.dls.train.device.type == "cpu"


@pytest.mark.filterwarnings("error:.*CUDA")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype):
    learn, expected, seen = small(lr=0.01), small(lr=0.01), set()
    learn = learn.to_bf16().to_xla() if dtype == torch.bfloat16 else learn.to_xla().to_fp16(init_scale=256)
    learn.model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    for each in (learn, expected):
        each.metrics = []
        each.fit(2)
    assert seen == {dtype}
    assert_same(learn, expected, atol=0.02, rtol=0.02)


def test_float16_skips_the_steps_that_overflow():
    learn, scales = small().to_fp16(init_scale=2.0**40).to_xla(), []
    learn.fit(1, cbs=fa.Callback(after_batch=lambda self: scales.append(self.scaler.get_scale())))
    assert scales[:4] == [2.0**39, 2.0**38, 2.0**37, 2.0**36]
    torch.testing.assert_close(learn.model.state_dict(), jobs.make_model().state_dict(), check_device=False)


def test_vision_learner_fine_tunes_a_resnet_as_the_cpu_does(folder):
    def make():
        dls = learners.pictures(folder, 16, num_workers=2)
        options = {"pretrained": False, "ps": 0.0, "opt_func": fa.SGD, "metrics": fa.accuracy}
        return fa.vision_learner(dls, fa.resnet18, **options)

    assert_same(*on_both(make, lambda learn: learn.fine_tune(1, 1e-4)), atol=5e-3, rtol=5e-3)


LOAD_WITHOUT_LAZULI = """
import sys
sys.modules["torch_xla"] = sys.modules["lazuli"] = None
from fastai.vision.all import *
learn = load_learner("export.pkl")
learn.load("saved", with_opt=False)
torch.save(learn.predict(sys.argv[1])[::2], "prediction.pt")
"""


@pytest.mark.backends("executor", "xla")
def test_augmented_training_learns_and_its_export_opens_without_lazuli(folder, tmp_path):
    fa.set_seed(0)
    transforms = [*fa.aug_transforms(size=24, min_scale=0.5), fa.Normalize()]
    dls = learners.pictures(folder, batch_tfms=transforms)
    learn = learners.tiny_vision_learner(dls, path=tmp_path)
    counts, picture = [], folder / "valid/blue/39.png"
    learn.to_xla().fit_one_cycle(8, 0.02, cbs=fa.Callback(after_epoch=lambda _: counts.append(compiles())))
    assert learn.recorder.values[-1][-1] == 1 and dls.one_batch()[0].is_xla
    # Garbage collection decides which of the transforms' results outlive their step.
    assert counts[-1] <= counts[0] + 4 <= 20 and not met.executed_fallback_ops()

    learn.save("saved")
    learn.export()
    label, _, probabilities = learn.predict(picture)
    run = jobs.run_script("-c", LOAD_WITHOUT_LAZULI, picture)
    assert run.returncode == 0, run.stderr
    loaded = torch.load("prediction.pt", weights_only=False)
    assert loaded[0] == label == "blue"
    torch.testing.assert_close(loaded[1], probabilities, atol=1e-4, rtol=1e-4)
    assert hasattr(learn, "xla_step") and learn.load("saved").validate()[-1] == 1


def test_augmentations_give_the_pixels_of_the_cpu():
    """With the draws fixed, since the device has random numbers of its own."""
    draws = lambda *values: {"p": 1.0, "draw": list(values)}  # noqa: E731
    transforms = fa.setup_aug_tfms(
        [
            fa.Dihedral(**draws(0, 3, 6)),
            fa.Rotate(**draws(-10.0, 5.0, 30.0)),
            fa.Zoom(draw_x=0.3, draw_y=0.6, **draws(1.0, 1.1, 1.3)),
            fa.Warp(p=1.0, draw_x=[0.1, -0.2, 0.0], draw_y=[0.2, 0.1, -0.1]),
            fa.Brightness(**draws(0.4, 0.5, 0.7)),
            fa.Contrast(**draws(0.8, 1.0, 1.2)),
            fa.Saturation(**draws(0.8, 1.0, 1.2)),
        ]
    )
    images = fa.TensorImage(torch.rand(3, 3, 12, 12))
    got, expected = (fa.Pipeline(transforms, split_idx=0)(images.clone().to(d)) for d in ("xla", "cpu"))
    assert got.is_xla and type(got) is fa.TensorImage and not torch.allclose(expected, images, atol=0.1)
    torch.testing.assert_close(got.cpu(), expected, atol=1e-3, rtol=0)
    assert not met.executed_fallback_ops()


@pytest.mark.backends("executor", "xla")
def test_random_crops_match_the_cpu_with_one_program_for_all_sizes():
    batch = fa.TensorImage(torch.rand(2, 3, 20, 24)), fa.TensorMask(torch.randint(5, (2, 20, 24)))
    crop, counts, sizes = fa.RandomResizedCropGPU((12, 14), min_scale=0.2), [], set()
    for seed in range(8):
        results = []
        for device in ("xla", "cpu"):
            fa.set_seed(seed)
            results.append(fa.to_cpu(crop(fa.to_device(batch, device), split_idx=0)))
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)
        counts.append(compiles())
        sizes.add(crop.cp_size)
    assert len(sizes) > 4 and counts[0] == counts[-1]
