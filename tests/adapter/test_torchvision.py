"""torchvision's own operators run its CPU kernels. On the CPU they are counted, but need no warning."""

import warnings

import pytest
import torch
from support.harness import rand, randn, run_on
from torchvision import ops
from torchvision.models import detection

import lazuli
import lazuli.runtime
import torch_xla.debug.metrics as met
from lazuli import _callbacks

CORNERS = rand(6, 2, high=20)
BOXES = torch.cat([CORNERS, CORNERS + rand(6, 2, low=9, high=30)], 1)
IMAGE = randn(1, 8, 48, 48)  # Large enough to be read where it lies.


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    if lazuli.runtime.platform() != "cpu":
        pytest.skip("an accelerator warns")
    monkeypatch.setattr(_callbacks, "_warned_operators", set())
    met.clear_all()
    with warnings.catch_warnings():
        warnings.simplefilter("error", lazuli.FallbackWarning)
        yield


@pytest.mark.parametrize(
    ("name", "function", "args"),
    [
        ("nms", ops.nms, (BOXES, rand(6), 0.2)),
        ("nms", ops.batched_nms, (BOXES, rand(6), torch.arange(6) % 2, 0.2)),
        *(
            (name, getattr(ops, name), (IMAGE, [BOXES], 2))
            for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
        ),
        ("deform_conv2d", ops.deform_conv2d, (randn(1, 2, 5, 5), randn(1, 8, 4, 4), randn(3, 2, 2, 2))),
    ],
)
def test_operator(name, function, args):
    found, expected = (run_on(device, function, args, {}, grad=True) for device in ("xla", "cpu"))
    torch.testing.assert_close(
        (found.result, found.gradients), (expected.result, expected.gradients), check_device=False
    )
    assert found.result.is_xla and met.counter_value(f"torchvision::{name}") == 1
    assert f"torchvision::{name}" in met.executed_fallback_ops()


@pytest.mark.backends("executor")
@pytest.mark.parametrize("has_regions", [True, False])
def test_a_detector_trains_and_detects(has_regions):
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors, sizes = detection.rpn.AnchorGenerator([(16, 32)], [(1.0,)]), {"min_size": 48, "max_size": 48}
    if has_regions:
        pool = ops.MultiScaleRoIAlign(["0"], 2, 2)
        model = detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, box_roi_pool=pool, **sizes)
    else:
        model = detection.RetinaNet(backbone, 3, anchor_generator=anchors, score_thresh=0, **sizes)
    image = rand(3, 48, 48)
    expected = model.eval()([image])[0]["scores"][:5]
    model, image = model.to("xla"), image.to("xla")
    torch.testing.assert_close(model([image])[0]["scores"][:5].cpu(), expected)
    targets = {"boxes": BOXES.to("xla"), "labels": torch.ones(6, dtype=torch.long, device="xla")}
    sum(model.train()([image], [targets]).values()).backward()
    assert backbone.weight.grad.any() and met.counter_value("aten::nonzero") > 0


def test_the_users_own_fallback_still_warns():
    ops.remove_small_boxes(BOXES.to("xla"), 1)
    with pytest.raises(lazuli.FallbackWarning, match="nonzero"):
        BOXES.to("xla").nonzero()
