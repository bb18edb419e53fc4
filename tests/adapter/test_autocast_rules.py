"""Other libraries' operators follow, on xla, the autocast rule that they have for the CPU or CUDA."""

import pytest
import torch
from support.harness import no_fallback, randn, same_as_cpu
from torchvision import ops

BOXES = torch.tensor([[0, 0, 0, 4, 4.0], [0, 1, 1, 5, 3]])


@pytest.mark.parametrize("compiled", [False, True])
@same_as_cpu
def test_roi_align_and_its_gradient(device, compiled):
    features = randn(1, 2, 6, 6, seed=0).bfloat16().to(device).requires_grad_()
    align = torch.compile(ops.roi_align, backend="aot_eager") if compiled else ops.roi_align
    with torch.autocast(device, torch.bfloat16):
        pooled = align(features, BOXES.to(device), 2)
    return pooled, torch.autograd.grad(pooled.sum(), features)


@same_as_cpu
def test_nms_with_narrow_scores(device):
    with torch.autocast(device, torch.bfloat16):
        return ops.nms(BOXES[:, 1:].to(device), torch.tensor([0.2, 0.9], device=device).bfloat16(), 0.1)


def test_a_rule_that_only_cuda_has():
    features = randn(1, 2, 6, 6).bfloat16()
    with torch.autocast("xla"):
        pooled = ops.roi_pool(features.to("xla"), BOXES.to("xla"), 2)
    assert torch.equal(pooled.cpu(), ops.roi_pool(features.float(), BOXES, 2).bfloat16())


@pytest.mark.parametrize("device", ["cpu", "cuda", None])
def test_a_custom_operator_stays_on_the_device(device):
    @torch.library.custom_op(f"lazuli_tests::halve_{device}", mutates_args=())
    def halve(x: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x / 2, counts + 1

    x, counts = torch.ones(2, device="xla"), torch.ones(2, dtype=torch.int64, device="xla")
    with torch.autocast("xla"), no_fallback():
        assert halve(x, counts)[0].dtype == torch.float32
        if device:  # After the first call.
            halve.register_autocast(device, torch.float16)
        halves, counts = halve(x, counts)
    assert halves.dtype == (torch.float16 if device else torch.float32)
    assert (halves.tolist(), counts.tolist(), counts.dtype) == ([0.5, 0.5], [2, 2], torch.int64)
    assert halve(x, counts)[0].dtype == torch.float32


def test_a_composite_without_a_rule_is_cast_inside():
    with torch.library._scoped_library("lazuli_tests", "FRAGMENT") as library:
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", lambda x: x @ x, "CompositeImplicitAutograd")
        with torch.autocast("xla"):
            assert torch.ops.lazuli_tests.square(torch.ones(2, 2, device="xla")).dtype == torch.bfloat16
