"""Float8 tensors hold the same bytes as on the CPU, whatever is done to them."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_matches_cpu, no_fallback, padding, rand, randn

import lazuli.runtime
import torch_xla

FORMATS = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]

pytestmark = [pytest.mark.backends("executor", "xla"), pytest.mark.filterwarnings("ignore:Casting complex")]
each_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def boundaries(dtype):
    """Each value, each tie between two, the float32s beside those, and what lies beyond both ends."""
    values = every_value(dtype).double()
    values = values[values.isfinite() & (values >= 0)].unique()
    values = torch.cat([values, 2 * values[-1:] - values[-2], 2 * values[-1:], values[:1] / 2]).unique()
    extremes = torch.tensor([0, 1e-45, 1e-30, 3.4e38, torch.inf, torch.nan])
    points = torch.cat([values.float(), ((values[1:] + values[:-1]) / 2).float(), extremes])
    points = torch.cat([points, points.nextafter(extremes[0]), points.nextafter(extremes[-2])])
    return torch.cat([points, -points])


def assert_same_bits(function, *args):
    """`function` gives a list. In a dtype that has many NaNs, any will do."""
    expected = function(*copy.deepcopy(args))
    with no_fallback():
        actual = function(*(arg.to("xla") for arg in args))
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert (got.device.type, got.dtype, got.shape) == ("xla", want.dtype, want.shape), index
        got = got.cpu()
        if want.dtype in FLOATS:
            got, want = (torch.where(x.isnan(), torch.nan, x) for x in (got, want))
        got, want = (x.reshape(-1).contiguous().view(torch.uint8) for x in (got, want))
        assert torch.equal(got, want), f"result {index} differs at bytes {(got != want).nonzero().flatten()}"


@each_format
def test_every_value_is_cast_to_every_dtype(dtype):
    values = every_value(dtype)
    # Outside an integer's range, C++ leaves the result open.
    small = values.view(torch.uint8)[(values.float() > -1) & (values.float() < 128)].view(dtype)

    def casts(x, small):
        results = [x.to(other) for other in [*FLOATS, *FORMATS, torch.bool]]
        return results + [small.to(other) for other in INTEGERS]

    assert_same_bits(casts, values, small)


@each_format
def test_every_dtype_is_rounded_as_on_the_cpu(dtype):
    points, whole = boundaries(dtype), torch.arange(-600, 600)
    # XLA flushes a double that would be a subnormal float32.
    doubles = points[~(points.abs() < 2**-125)].double()
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    sources = [
        points,
        doubles * (1 + 2**-40),
        doubles.cdouble() * (1 - 2**-40),
        points.cfloat(),
        whole > 0,
        whole << 40,
    ]
    sources += [halves.view(torch.float16), halves.view(torch.bfloat16)]
    sources += [whole.to(other) for other in INTEGERS]
    assert_same_bits(lambda *xs: [x.to(dtype) for x in xs], *sources)


@each_format
def test_a_round_trip_is_not_optimized_away(dtype):
    assert_same_bits(lambda x: [x.to(dtype).float() * 2, x.bfloat16().to(dtype).half()], randn(999) * 99)


@pytest.mark.backends("executor")
@each_format
def test_a_number_is_rounded_as_a_tensor_is(dtype):
    def fill_with_each(x):
        for element, number in zip(x, numbers, strict=True):
            element.fill_(number)
        return [x]

    numbers = boundaries(dtype).double()
    numbers = torch.cat([numbers, numbers * (1 + 2**-40), numbers * (1 - 2**-40)])
    numbers = numbers[~(numbers.abs() > torch.finfo(dtype).max)].tolist()
    assert_same_bits(fill_with_each, torch.empty(len(numbers), dtype=dtype))
    with pytest.raises(RuntimeError, match="overflow"):
        torch.full([2], torch.finfo(dtype).max * 1.5, dtype=dtype, device="xla")


def rearranged(x, rows, mask):
    written = x.clone()
    written[1:3, ::2] = x[4:6, 1::2]
    written[7] = 2.0
    written.t()[5].copy_(x[0])
    written[8].zero_()
    written[9, :4].view(torch.float32).fill_(1.2345)
    views = [x.t()[3:, ::2].clone(), x.view(torch.int32) + 1, (x.view(torch.int16) + 1).view(x.dtype)]
    joined = [torch.cat([x, x.t()], 1), torch.stack([x[0], x[:, 0]]), x.repeat(2, 1), x.flip(0), x.roll(3)]
    picked = [x[rows], x[rows, rows], x.index_select(1, rows), F.embedding(rows, x), x.where(mask, x.t())]
    filled = [torch.zeros_like(x), x.new_ones(3), x.new_full([2], 0.3), F.pad(x, (1, 2), value=1)]
    return [written, *views, *joined, *picked, *filled, torch.eye(3, dtype=x.dtype, device=x.device)]


@each_format
def test_moving_elements_keeps_their_bits(dtype):
    assert_same_bits(rearranged, every_value(dtype).view(16, 16), torch.tensor([15, 7, 0]), randn(16, 16) > 0)


def test_writing_by_index_and_padded_sizes():
    def put(x, rows):
        x[rows] = x[:2].roll(1, 1)
        return [x, x.float().nan_to_num().to(E4M3), torch.cat([x, x])]

    for policy in "changing", "always":
        with padding(policy):
            assert_same_bits(put, every_value(E5M2)[:250].view(10, 25), torch.tensor([9, 3]))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz], ids=str)
def test_the_elementwise_operators_that_the_cpu_has(dtype):
    def operators(x):
        return [x == x.roll(128), x != 1.03, x.isnan(), x.any(), x[:64].abs(), x[:90] * x[30:120]]

    assert_same_bits(operators, every_value(dtype))
    assert_same_bits(lambda x: [x[:80].sum(dtype=torch.float64)], every_value(dtype))
    assert torch.equal(every_value(dtype).to("xla").isinf().cpu(), every_value(dtype).float().isinf())


@pytest.mark.backends("executor")
def test_what_the_cpu_refuses_names_the_dtype():
    x = randn(3).to("xla", E4M3)
    for call in lambda: x + x, x.exp, x.max, lambda: x * x.float(), lambda: torch.cat([x, x.to(E5M2)]):
        with pytest.raises(RuntimeError, match="Float8"):
            call()


@pytest.mark.backends("executor")
@each_format
def test_reading_printing_and_saving(dtype):
    host = every_value(dtype)[60:66].view(2, 3).t()
    x = host.to("xla").flip(0).flip(0)
    assert x.untyped_storage().nbytes() == 6
    assert x.tolist() == host.tolist() and x[1, 1].item() == host[1, 1].item()
    assert "".join(str(x).split()).replace("device='xla:0',", "") == "".join(str(host).split())
    torch.save(x, file := io.BytesIO())
    for same in copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue())):
        assert (same.device, same.dtype, same.stride()) == (x.device, dtype, x.stride())
        assert same.float().tolist() == host.tolist()


def test_weights_stay_bytes_and_train_through_casts():
    def step(x, stored, master):
        y = F.linear(x, stored.float()) @ master.to(E5M2).float()
        return [y, *torch.autograd.grad(y.sum(), (x, stored, master))]

    def whole(*shape):
        return (randn(*shape) * 2).round()

    inputs = whole(3, 8), whole(4, 8).to(E4M3), whole(4, 5)
    assert_same_bits(lambda *xs: [y.detach() for y in step(*(x.requires_grad_() for x in xs))], *inputs)
    weight = (inputs[0].to("xla") + 1).to(E4M3)
    torch_xla.sync()
    assert "%v0: tensor<3x8xui8>" in lazuli.runtime.stablehlo([weight.float()])


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2fnuz], ids=str)
def test_products_are_rounded_once(dtype):
    # Quarters, whose sums are exact in any order.
    x, weight, bias = (((randn(*shape) * 4).round() / 4).to(dtype) for shape in [(5, 40), (7, 40), (7,)])
    assert_same_bits(
        lambda x, w, b: [x @ w.t(), F.linear(x, w), F.linear(x, w, b), F.linear(x[None], w, b)],
        x,
        weight,
        bias,
    )


def factors():
    return randn(6, 32).to(E4M3), randn(16, 32).to(E5M2).t()


@pytest.mark.parametrize("out_dtype", [None, E5M2, torch.bfloat16, torch.float32], ids=str)
def test_scaled_mm_with_a_scale_for_each_tensor(out_dtype):
    def products(a, b, scale_a, scale_b, bias):
        out = a.new_empty(0, dtype=out_dtype or torch.float32)
        return [
            torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype),
            torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype, use_fast_accum=True),
            torch._scaled_mm(a, b, scale_a, scale_b, out=out),
        ]

    a, b = (((x.float() * 4).round() / 4).to(x.dtype) for x in factors())
    assert_same_bits(products, a, b, torch.tensor(0.5), torch.tensor([[4.0]]), randn(16).bfloat16())


def test_scaled_mm_with_a_scale_for_each_row_and_in_its_newer_spelling():
    """Older releases have neither on the CPU."""

    def products(a, b, rows, columns, bias):
        if a.is_cpu:
            exact = a.float() @ b.float()
            return [exact * rows * columns + bias] * 2 + [(exact * rows[0] * columns[0, 0]).bfloat16()]
        each, one = F.ScalingType.RowWise, F.ScalingType.TensorWise
        return [
            torch._scaled_mm(a, b, rows, columns, bias, out_dtype=torch.float32),
            F.scaled_mm(a, b, rows, each, columns, each, bias=bias, output_dtype=torch.float32),
            F.scaled_mm(a, b, rows[0], one, columns[0, 0], one),
        ]

    assert_matches_cpu(products, *factors(), rand(6, 1), rand(1, 16), randn(16), grad=False)


@pytest.mark.backends("executor")
def test_scaled_mm_refuses_what_does_not_fit():
    a, b = (x.to("xla") for x in factors())
    one = torch.ones([], device="xla")
    for arguments, message in [
        ((a, a, one, one), "inner sizes"),
        ((a[None], b, one, one), "dimensions"),
        ((a, b, one, one, one.expand(6)), "bias"),
        ((a, b, one.expand(1, 6), one.expand(16, 1)), "scal"),
        ((a, b.float(), one, one), "[Ff]loat8"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            torch._scaled_mm(*arguments)
