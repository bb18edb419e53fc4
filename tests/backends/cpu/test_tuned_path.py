"""The tuned CPU path against the CPU, and against the plain evaluator and XLA."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback, randn, run_on, tensors_in
from torch import nn

import lazuli.metrics
import lazuli.runtime
import torch_xla

pytestmark = pytest.mark.backends("executor")


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
        )
        for norm in (self.body[1], self.body[4]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return F.relu(self.body(x) + x)


class Between(nn.Module):
    """A function between two convolutions, where images are channels-last on both sides."""

    def __init__(self, function, channels=6):
        super().__init__()
        self.first, self.function, self.last = nn.Conv2d(3, 6, 2), function, nn.Conv2d(channels, 2, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class After(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def overwrite_patch(x):
    x = x.clone()
    x[1:, 2:5, 1:3, 2:] = x[:2, :3, 3:5, :-2] * 2
    return x


def fused_attention(qkv):
    q, k, v = qkv.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def masked_attention(q, k, v):
    mask = torch.arange(k.shape[2], device=q.device) % 3 != 1
    return F.scaled_dot_product_attention(q, k, v, mask.expand(q.shape[2], -1), scale=0.3)


def make_cases():
    """name: (the kernels it must use, function, arguments...)"""
    torch.manual_seed(0)
    image, convs = randn(3, 3, 9, 8), "conv conv_input conv_filters"
    norms = "moments normalize batch_norm_gradient"
    pools, attention = "max_pool max_pool_gradient", "attention attention_gradient"
    return {
        "conv": (convs, nn.Conv2d(5, 7, (3, 2), (2, 1), (1, 2), (1, 2)), randn(3, 5, 11, 9)),
        "conv 1d": (convs, nn.Conv1d(5, 7, 4, 3, 2), randn(2, 5, 19)),
        "conv 3d": (convs, nn.Conv3d(3, 5, (3, 2, 4), (2, 1, 1), (2, 0, 1), (2, 1, 1)), randn(2, 3, 8, 4, 5)),
        "grouped 3d": (convs, nn.Conv3d(6, 4, 2, groups=2), randn(2, 6, 3, 4, 5)),
        "transposed 3d": (convs, nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, groups=2), randn(2, 4, 3, 2, 3)),
        "max pool 3d": (pools, nn.MaxPool3d(3, 2, 1, 1, True, True), randn(2, 3, 6, 7, 5).round()),
        "grouped": (convs, nn.Conv2d(6, 9, 3, groups=3), randn(2, 6, 7, 5)),
        "depthwise": (convs, nn.Conv2d(19, 19, 5, 2, 2, groups=19), randn(2, 19, 9, 11)),
        "winograd": (f"{convs} transpose", nn.Conv2d(33, 47, 3, padding=1), randn(5, 33, 15, 11)),
        "transposed": (convs, nn.ConvTranspose2d(6, 3, 4, 2, 1, output_padding=1), randn(2, 6, 5, 3)),
        "transposed dilated": (convs, nn.ConvTranspose2d(4, 6, 3, 1, 0, 2, 2, dilation=3), randn(2, 4, 5, 3)),
        "channels-last input": (convs, nn.Conv2d(3, 4, 3), image.to(memory_format=torch.channels_last)),
        "max pool": (pools, nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True), randn(2, 11, 8, 9)),
        "max pool dilated": (pools, nn.MaxPool2d((2, 3), 1, dilation=2), randn(2, 3, 8, 9)),
        "batch norm": (norms, nn.BatchNorm2d(3), image + 3),
        "batch norm 1d": (norms, nn.BatchNorm1d(13, affine=False), randn(7, 13)),
        "batch norm 3d": (norms, nn.BatchNorm3d(5), randn(2, 5, 3, 2, 4)),
        "residual block": (f"{convs} {norms}", Residual(5), randn(3, 5, 6, 7)),
        "frozen residual block": (convs, Residual(5).eval(), randn(3, 5, 6, 7)),
        "activation": (convs, Between(F.silu), image),
        "concat": (convs, Between(lambda x: torch.cat([x, x[:, 1:3].tanh()], 1), 8), image),
        "slice": (convs, Between(lambda x: x[1:, :, ::2, 1:4]), image),
        "pad and flip": (
            convs,
            Between(lambda x: F.pad(x, (1, 0, 2, 3, 0, 1), value=2).flip(1, 2), 7),
            image,
        ),
        "average pool": (convs, Between(lambda x: F.avg_pool2d(x, (3, 2), (2, 1), (1, 0))), image),
        "slice update": (convs, Between(overwrite_patch), image),
        "gate": (convs, Between(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), image),
        "centered rows": (convs, Between(lambda x: x - x.sum((0, 3), keepdim=True)), image),
        "softmax of channels": (convs, Between(lambda x: x.softmax(1)), image),
        "softmax of pixels": (convs, Between(lambda x: x.flatten(2).softmax(2).view_as(x)), image),
        "swapped sides": (convs, Between(lambda x: x.transpose(2, 3) + 1), image),
        "group norm": ("group_norm group_norm_gradient", Between(nn.GroupNorm(2, 6)), image),
        "instance norm": ("fusion reduce", Between(nn.InstanceNorm2d(6, affine=True)), image),
        "ceiled average": (convs, Between(nn.AvgPool2d(3, 2, 1, True, False)), image),
        "bilinear": ("resample", Between(nn.Upsample((11, 5), mode="bilinear")), image),
        "antialiased": (
            "resample",
            lambda x: F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
            image,
        ),
        "doubled": ("reduce", Between(nn.Upsample(scale_factor=2)), image),
        "reduced across": (
            "reduce",
            lambda x: (x.mT.sum((0, 2)), x.amax((1, 3)), x.sum()),
            randn(3, 70, 5, 9),
        ),
        "sum over the batch": (convs, After(nn.Conv2d(3, 4, 2), lambda y: y.sum(0)), image),
        "result used twice": (convs, After(nn.Conv2d(3, 4, 2), lambda y: (y, y.relu())), image),
        "bias after relu": (
            convs,
            After(nn.Conv2d(3, 4, 2), lambda y: y.relu() + y.new_ones(4, 1, 1)),
            image,
        ),
        "linear": ("gemm reduce", nn.Sequential(nn.Linear(37, 41), nn.ReLU()), randn(3, 41, 37)),
        "one sample": ("gemm", nn.Sequential(nn.Linear(131, 97), nn.ReLU()), randn(1, 131)),
        "matrix by vector": ("gemm", torch.mv, randn(112, 99), randn(99)),
        "ordered": ("order", lambda x: (x.topk(3, 0), x.sort(1, True), x.min(1), x.argmax()), randn(9, 99)),
        "bias along rows": ("gemm", lambda a, b, c: a @ b + c, randn(33, 21), randn(21, 33), randn(33, 1)),
        "strided product": ("gemm", lambda a, b: a[1:, ::2].t() @ b[:, 3:], randn(30, 50), randn(29, 40)),
        "broadcast product": ("gemm", torch.matmul, randn(2, 3, 19, 23), randn(3, 23, 21)),
        "layer norm": ("layer_norm layer_norm_gradient", nn.LayerNorm((5, 7)), randn(3, 4, 5, 7) + 3),
        "fused attention": (attention, fused_attention, randn(2, 53, 3 * 2 * 9)),
        "masked attention": (attention, masked_attention, randn(2, 3, 7, 5), *randn(2, 2, 3, 11, 5).unbind()),
    }


CASES = make_cases()


def kernel_counts():
    counters = lazuli.metrics.counters().items()
    return {name.removeprefix("Kernel::"): count for name, count in counters if name.startswith("Kernel::")}


def results_on(device, function, *args):
    outcome = run_on(device, function, args, {}, grad=True)
    return [
        tensor.detach().cpu() for tensor in tensors_in((outcome.result, outcome.arguments, outcome.gradients))
    ]


def with_kernels(run):
    """What `run` returns, and how often each kernel was placed in the programs that it compiled."""
    before = kernel_counts()
    with no_fallback():
        result = run()
    placed = {name: count - before.get(name, 0) for name, count in kernel_counts().items()}
    return result, {name: count for name, count in placed.items() if count}


def assert_all_close(actual, expected, what="results"):
    """Sums cancel, so the error follows the largest entry; where all cancel, that of the other tensors."""
    largest = max(
        float(want.nan_to_num(0, 0, 0).abs().max()) for want in expected if want.is_floating_point()
    )
    for got, want in zip(actual, expected, strict=True):
        atol = 1e-5 * max(float(want.nan_to_num(0, 0, 0).abs().max()), largest / 10)
        torch.testing.assert_close(got, want, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}")


def all_results():
    results = {name: results_on("xla", *case[1:]) for name, case in CASES.items()}
    torch.manual_seed(2**63 + 12345)
    draws = torch.rand(3, 11111, device="xla"), torch.rand(7, dtype=torch.float64, device="xla")
    return results | {"random numbers": [draw.cpu() for draw in draws]}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_cpu(name):
    kernels, *call = CASES[name]
    actual, placed = with_kernels(lambda: results_on("xla", *call))
    assert set(kernels.split()) <= set(placed)
    assert_all_close(actual, results_on("cpu", *call))


@pytest.mark.heavy
@pytest.mark.parametrize("other", ["reference", "xla"])
def test_the_other_backends_agree_and_call_no_kernel(other):
    tuned_results = all_results()
    lazuli.runtime.set_cpu_backend(other)
    plain, placed = with_kernels(all_results)
    assert not placed
    for name, tuned in tuned_results.items():
        assert_all_close(tuned, plain[name], what=name)


def test_images_stay_channels_last_between_kernels():
    model = nn.Sequential(
        nn.Conv2d(4, 9, 3), Residual(9), nn.MaxPool2d(2), nn.SiLU(), Residual(9), nn.Conv2d(9, 9, 1)
    ).to("xla")
    image = randn(4, 4, 37, 35).to("xla")
    torch_xla.sync()

    def step():
        model(image).square().mean().backward()
        torch_xla.sync()

    _, placed = with_kernels(step)
    assert placed["conv"] == 6
    assert "transpose" not in placed
    assert placed["interleave"] <= 2  # Of the input, for the first layer's two passes.


def test_a_slice_that_moves_between_kernels():
    """Its starts become inputs of the program, which must follow the dimensions to channels-last."""
    conv, image = nn.Conv2d(3, 6, 2), randn(3, 3, 9, 8)
    for i in range(4):
        model = After(conv, lambda y, i=i: y[:, i : i + 2, 4 - i : 7 - i, i // 2 : i // 2 + 4].sin())
        assert_all_close(results_on("xla", model, image), results_on("cpu", model, image))


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_winograd_does_not_spread_what_is_not_finite(special):
    x, weight = randn(4, 32, 12, 12), randn(32, 32, 3, 3)
    x[1, 2, 5, 5] = special
    actual = F.conv2d(x.to("xla"), weight.to("xla"), padding=1).cpu()
    assert (~actual.isfinite()).sum() == 32 * 9
    assert_all_close([actual], [F.conv2d(x.double(), weight.double(), padding=1).float()])


def test_layer_norm_of_a_long_row_with_many_equal_values():
    x = torch.where(torch.rand(500_000) < 0.5, 1.0, randn(500_000) * 0.7)
    actual = F.layer_norm(x.to("xla"), x.shape).cpu()
    torch.testing.assert_close(actual, F.layer_norm(x.double(), x.shape).float(), rtol=2e-6, atol=2e-6)


def test_a_program_gives_the_same_bits_twice():
    model, image = Residual(24), randn(8, 24, 21, 19)
    first = results_on("xla", model, image)
    for _ in range(3):
        assert all(map(torch.equal, first, results_on("xla", model, image)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_computed_in_float32(dtype):
    x, weight = randn(2, 9, 8, 7, dtype=dtype), randn(5, 9, 3, 3, dtype=dtype)
    actual, placed = with_kernels(lambda: F.max_pool2d(F.conv2d(x.to("xla"), weight.to("xla")), 2).cpu())
    assert {"conv", "max_pool"} <= set(placed)
    expected = F.max_pool2d(F.conv2d(x.double(), weight.double()), 2).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
