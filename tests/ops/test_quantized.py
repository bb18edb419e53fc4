import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, assert_matches_cpu, no_fallback, rand, randint, randn, strided

import lazuli.runtime
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear

aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def int8(*shape):
    return randint(-128, 128, *shape, dtype=torch.int8)


def uint8(*shape):
    return randint(0, 256, *shape, dtype=torch.uint8)


def calls(fn, *args):
    """The kernels that the executor runs for it."""
    listing = lazuli.runtime.stablehlo([fn(*(x.to("xla") for x in args))], tuned=True)
    return [line.split()[2].split("(")[0] for line in listing.splitlines() if " = lazuli_" in line]


# ---- 8 bits ----


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (int8(1, 130), int8(37, 130).t()),
        (int8(70, 19).t(), int8(70, 67)),
        (uint8(20, 33), int8(40, 50)[3:36, 1:]),
        (int8(3, 9), strided(int8(9, 5))),
        (int8(3, 9), int8(1, 5).expand(9, 5)),
        (int8(2, 0), int8(0, 3)),
    ],
)
def test_int_mm(a, b):
    assert_matches_cpu(lambda a, b: a.int() @ b.int(), a, b)
    with no_fallback():
        assert_close(torch._int_mm(a.to("xla"), b.to("xla")), a.int() @ b.int())


@pytest.mark.parametrize("dtype", FLOATS)
def test_int8_weights_are_scaled_before_the_sums_are_rounded(dtype):
    x, weight, scale = 300 * randn(3, 64, dtype=dtype), int8(20, 64), rand(20, dtype=dtype) / 1e5
    assert_matches_cpu(torch._weight_int8pack_mm, x, weight, scale, grad=False)


# ---- 4 bits ----


def int4_weights(cols, depth, group, dtype):
    """The codes, the scales and zeros, and the weights that they stand for."""
    codes, factors = randint(0, 16, cols, depth, dtype=torch.int32), randn(depth // group, cols, 2) / 50
    scale, zero = factors.to(dtype).double().repeat_interleave(group, 0).permute(2, 1, 0)
    return codes, factors.to(dtype), (codes - 8) * scale + zero


@pytest.mark.parametrize("cols", [16, 64, 176])
def test_int4_weights_are_packed_as_on_the_cpu(cols):
    assert_matches_cpu(
        aten._convert_weight_to_int4pack_for_cpu, randint(0, 16, cols, 6, dtype=torch.int32), 1
    )


@pytest.mark.parametrize(
    ("rows", "cols", "group", "dtype"),
    [
        (1, 176, 32, torch.bfloat16),
        (3, 16, 256, torch.float16),
        (20, 112, 64, torch.float32),
        (0, 64, 32, torch.float32),
    ],
)
def test_int4_weights_that_the_cpu_packed(rows, cols, group, dtype):
    codes, factors, _ = int4_weights(cols, 256, group, dtype)
    packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    x = randn(rows, 256, dtype=dtype)
    assert_matches_cpu(aten._weight_int4pack_mm_for_cpu, x, packed, group, factors, grad=False)


@pytest.mark.parametrize(
    ("rows", "tiles", "group", "dtype"),
    [(1, 8, 32, torch.bfloat16), (5, 4, 128, torch.float16), (20, 2, 64, torch.float32)],
)
def test_int4_weights_in_tiles(rows, tiles, group, dtype):
    codes, factors, weight = int4_weights(72, 384, group, dtype)
    x, pairs = randn(rows, 384, dtype=dtype), (codes[:, ::2] << 4 | codes[:, 1::2]).byte()
    with no_fallback():
        packed = torch._convert_weight_to_int4pack(pairs.to("xla"), tiles)
        y = torch._weight_int4pack_mm(x.to("xla"), packed, group, factors.to("xla"))
        assert_close(y, F.linear(x.double(), weight).to(dtype))
    like = torch._convert_weight_to_int4pack(pairs.to("meta"), tiles)
    assert (packed.shape, packed.dtype) == (like.shape, like.dtype)


def test_tiles_are_cudas():
    codes = torch.zeros(16, 128, dtype=torch.uint8)
    codes[10, 64 + 32 + 2 * 8 + 2 * 3 + 1] = 5
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to("xla"), 4).cpu()
    assert packed.nonzero().tolist() == [[1, 1, 2 * 4 + 3, 1]] and packed.sum() == 5 << 4 * (4 + 2)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (torch._int_mm, [int8(2, 3), uint8(3, 2)], "expected a matrix of int8"),
        (torch._int_mm, [int8(2, 3), int8(4, 2)], "inner sizes differ"),
        (torch._weight_int8pack_mm, [randn(2, 4), int8(3, 4), randn(4)], "one scale"),
        (torch._weight_int8pack_mm, [randn(2, 4).double(), int8(3, 4), randn(3)], "but got float64"),
        (torch._convert_weight_to_int4pack, [uint8(8, 16), 3], "must be 2, 4 or 8"),
        (torch._convert_weight_to_int4pack, [uint8(8, 16), 4], "multiples of 8 and 32"),
        (aten._convert_weight_to_int4pack_for_cpu, [int8(8, 2).int(), 1], "multiples of 16 and 2"),
        (aten._weight_int4pack_mm_for_cpu, [randn(1, 64), uint8(16, 32), 0, randn(2, 16, 2)], "group size"),
        (
            aten._weight_int4pack_mm_for_cpu,
            [randn(1, 64), uint8(16, 32), 32, randn(16, 2, 2)],
            "shape .2, 16, 2",
        ),
        (aten._weight_int4pack_mm_for_cpu, [randn(1, 32), uint8(16, 32), 32, randn(2, 16, 2)], "inner sizes"),
        (
            torch._weight_int4pack_mm,
            [randn(1, 32), int8(1, 1, 32, 3).int(), 32, randn(1, 8, 2)],
            "no shape of",
        ),
    ],
)
def test_bad_arguments(fn, args, message):
    with pytest.raises(RuntimeError, match=message):
        fn(*(x.to("xla") if isinstance(x, torch.Tensor) else x for x in args))


# ---- Weights that the user's code dequantizes ----


def by_column(x, codes, scale, zero):
    return F.linear(x, ((codes.to(x.dtype) - zero.to(x.dtype)) * scale).flatten(1).to(x.dtype))


def by_row(x, codes, scale):
    return x @ (scale * codes.to(x.dtype)).flatten(0, 1)


BF16, F16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
CODES, SCALES = int8(21, 3, 16), rand(21, 3, 1) / 999

DEQUANTIZED = {
    "groups": (by_column, randn(2, 48), CODES, SCALES, int8(21, 3, 1)),
    "unsigned, with float zeros": (by_column, randn(30, 48), uint8(21, 3, 16), SCALES, randn(21, 3, 1)),
    "bfloat16": (by_column, randn(2, 48, **BF16), CODES, SCALES, int8(21, 3, 1)),
    "many rows of bfloat16": (by_column, randn(30, 48, **BF16), CODES, SCALES.bfloat16(), int8(21, 3, 1)),
    "a batch": (by_column, randn(48, 3, 2).permute(2, 1, 0), CODES, SCALES, int8(21, 3, 1)),
    "one group": (by_column, randn(1, 50, **F16), int8(21, 50), rand(21, 1, **F16) / 999, int8(21, 1)),
    "rows": (by_row, randn(2, 48), int8(3, 16, 21), rand(3, 1, 21) / 999),
}
LOOKALIKES = {
    "a difference that rounds": (by_column, randn(2, 48, **BF16), CODES, SCALES, 99 * randn(21, 3, 1)),
    "zeros of other groups": (by_column, randn(2, 48), CODES, SCALES, int8(21, 1, 1)),
    "interleaved groups": (by_column, randn(2, 48), int8(21, 16, 3), SCALES.mT, int8(21, 1, 3)),
    "scales that columns share": (by_row, randn(2, 48), int8(3, 16, 16), rand(3, 16, 1) / 999),
    "groups across the sum": (lambda x, w, s: x @ (w * s).flatten(1), randn(2, 21), CODES, SCALES),
    "wider codes": (by_column, randn(2, 48), CODES.short() * 3, SCALES, int8(21, 3, 1)),
}


@pytest.mark.parametrize("name", DEQUANTIZED | LOOKALIKES)
def test_dequantized_weights(name):
    assert_matches_cpu(*(DEQUANTIZED | LOOKALIKES)[name], grad=False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [4, 48])
def test_each_dequantized_weight_rounds_as_the_cpus(rows, dtype):
    x = torch.eye(rows, 48, dtype=dtype)
    assert_matches_cpu(by_column, x, CODES, SCALES, int8(21, 3, 1), grad=False, rtol=0, atol=0)


def test_gradients_pass_dequantized_weights():
    assert_matches_cpu(*DEQUANTIZED["groups"], atol=1e-3)


@pytest.mark.backends("executor")
def test_quantized_weights_are_read_in_place():
    for name, case in DEQUANTIZED.items():
        assert "lazuli_quantized_gemm" in calls(*case), name
    assert calls(*DEQUANTIZED["groups"]) == ["lazuli_quantized_gemm"]
    assert calls(lambda a, b: torch._int_mm(a, b.t()), int8(2, 8), int8(3, 8)) == ["lazuli_byte_gemm"]
    int4 = randn(1, 32), uint8(16, 16), randn(1, 16, 2)
    assert calls(lambda x, w, s: aten._weight_int4pack_mm_for_cpu(x, w, 32, s), *int4) == [
        "lazuli_quantized_gemm"
    ]


# ---- PyTorch/XLA's ----


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"quantize_activation": True}, {"block_size": 16, "int4_weight": True}]
)
def test_xla_quantized_linear(options, is_symmetric, dtype):
    layer = XlaQuantizedLinear(48, 21, is_symmetric, **options)
    codes, scale = (
        randint(-8, 8, *layer.weight.shape, dtype=torch.int8),
        layer.weight_scaler.uniform_().to(dtype),
    )
    zero = None if is_symmetric else torch.randn_like(scale)
    layer.load_quantized_weight(codes, scale, zero)
    weight = codes * scale.double().unsqueeze(1) - (0 if is_symmetric else zero.unsqueeze(1))
    x = randn(2, 3, 48, dtype=dtype)
    x[0, 1] = 0
    expected = x.double() @ (weight.flatten(0, 1) if "block_size" in options else weight.t())
    with no_fallback():
        y = layer.to("xla")(x.to("xla"))
    assert y.dtype == dtype
    is_exact = dtype == torch.float32 and "quantize_activation" not in options
    assert (y.cpu() - expected).norm() < (1e-6 if is_exact else 2e-2) * expected.norm()


def test_xla_quantized_matmul_checks_its_arguments():
    x, scale = randn(2, 48).to("xla"), rand(21).to("xla")
    with pytest.raises(AssertionError, match=r"weights of shape \[21, 48\]"):
        torch.ops.xla.quantized_matmul(x, int8(21, 40).to("xla"), scale)
    with pytest.raises(AssertionError, match="blocks of 5"):
        torch.ops.xla.quantized_matmul(x, int8(9, 5, 21).to("xla"), scale, block_size=5)
    with pytest.raises(AssertionError, match="activations cannot be quantized"):
        torch.ops.xla.quantized_matmul(
            x, int8(3, 16, 21).to("xla"), scale, block_size=16, quantize_activation=True
        )
