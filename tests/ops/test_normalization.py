import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, assert_same_error, count_compiles, no_fallback, rand, randn
from torch import nn


def trained(layer):
    """With parameters and statistics that are not their neutral first values."""
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(rand(*tensor.shape, low=0.5, high=1.5))
    return layer


ROWS = {
    "batch": (nn.BatchNorm2d(3, momentum=0.3), (4, 3, 2, 5)),
    "batch, evaluating": (nn.BatchNorm2d(3).eval(), (4, 3, 2, 5)),
    "batch, bare": (nn.BatchNorm1d(3, affine=False, track_running_stats=False), (4, 3)),
    "instance": (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 5)),
    "layer": (nn.LayerNorm((3, 5)), (2, 2, 3, 5)),
    "layer, bare": (nn.LayerNorm(5, elementwise_affine=False), (5,)),
    "layer, no rows": (nn.LayerNorm(5), (0, 5)),
    "group": (nn.GroupNorm(2, 6), (2, 6, 3, 2)),
    "rms": (nn.RMSNorm(5), (3, 5)),
    "weight": (nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (2, 2, 5)),
}


# float64 always takes the plain forms.
@pytest.mark.parametrize(("layer", "shape"), ROWS.values(), ids=ROWS)
def test_matches_cpu(layer, shape):
    assert_matches_cpu(trained(layer).double(), randn(*shape, dtype=torch.float64))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(4), nn.LayerNorm(3), nn.GroupNorm(2, 4)], ids=type)
def test_bfloat16_input_with_float32_parameters(layer):
    x = randn(5, 4, 2, 3, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(trained(layer), x, rtol=1.6e-2, atol=1e-2)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.LayerNorm(8)], ids=type)
def test_variance_survives_a_large_mean(layer):
    assert_matches_cpu(layer, randn(16, 8) + 3000, grad=False, atol=5e-3)


@pytest.mark.parametrize("name", ["_batch_norm_with_update", "_batch_norm_no_update"])
def test_forms_that_tracing_gives(name):
    learned = [randn(*shape).requires_grad_() for shape in [(4, 3, 2), (3,), (3,)]]
    assert_matches_cpu(getattr(torch.ops.aten, name), *learned, randn(3), rand(3, low=0.5), 0.1, 1e-3)


def test_epsilon_and_momentum_are_inputs():
    def normalize(eps, momentum):
        args = [randn(4, 3), randn(3), rand(3)]
        assert_matches_cpu(F.batch_norm, *args, training=True, eps=eps, momentum=momentum, grad=False)

    normalize(0.1, 0.2)
    with count_compiles() as compiles:
        normalize(0.3, 0.4)
    assert compiles.count == 0


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.BatchNorm1d(3), randn(4, 2), "2 elements"),
        (nn.LayerNorm(3), randn(4, 2), "input [4, 2] does not end in normalized_shape [3]"),
        (nn.LayerNorm(3), randn(4, 3).double(), "cannot normalize float64 with parameters of float32"),
    ],
)
def test_errors(layer, x, message):
    assert message in str(assert_same_error(layer, x))


@pytest.mark.parametrize("sizes", [(2, 2), (1, 0, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_parts_of_sync_batch_norm_add_up_to_one_batch(dtype, sizes):
    """The CPU lacks them, so its oracle is the whole batch."""
    wide = torch.promote_types(dtype, torch.float32)
    layer, whole = trained(nn.BatchNorm1d(3, dtype=wide)), randn(4, 3, 5, dtype=dtype).requires_grad_()
    weight, bias, *running, _ = (tensor.to("xla") for tensor in layer.state_dict().values())
    (expected := layer(whole)).backward(cotangent := randn(4, 3, 5, dtype=dtype))
    xs, grads = whole.detach().to("xla").split(sizes), cotangent.to("xla").split(sizes)
    counts = torch.tensor(sizes, dtype=torch.int32).to("xla") * 5
    with no_fallback():
        each = map(torch.stack, zip(*(torch.batch_norm_stats(x, 1e-5) for x in xs), strict=True))
        if len(set(sizes)) == 1:
            statistics = torch.batch_norm_gather_stats(xs[0], *each, *running, 0.1, 1e-5, 10)
        else:
            statistics = torch.batch_norm_gather_stats_with_counts(xs[0], *each, *running, 0.1, 1e-5, counts)
        y = torch.cat([torch.batch_norm_elemt(x, weight, bias, *statistics, 1e-5) for x in xs])
        saved = [(grad, x, *statistics, weight) for grad, x in zip(grads, xs, strict=True)]
        reduced = [torch.batch_norm_backward_reduce(*given, True, True, True) for given in saved]
        sums = [sum(parts) for parts in zip(*reduced, strict=True)]
        x_grad = torch.cat([torch.batch_norm_backward_elemt(*given, *sums[:2], counts) for given in saved])
    tolerance = 0.05 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(
        [y, x_grad, *sums[2:], *running],
        [expected, whole.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var],
        check_device=False,
        atol=tolerance,
        rtol=tolerance,
    )
    with pytest.raises(RuntimeError, match="expected mean of 3 elements, but got 2"):
        torch.batch_norm_elemt(xs[0], None, None, weight[:2], weight, 1e-5)
    with pytest.raises(RuntimeError, match="has no channel dimension"):
        torch.batch_norm_stats(weight, 1e-5)
