"""Corners of views and storages that random programs rarely reach."""

import pytest
import torch
from aliasing_programs import assert_program_matches_cpu
from support.harness import assert_matches_cpu, assert_same_error, randn, same_as_cpu

import torch_xla


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x + 1,
        lambda x: 2 * x,
        lambda x: x > 0,
        lambda x: x + x,
        lambda x: x + x[0],
        lambda x: x * x.sum(),
        lambda x: x.neg(),
        lambda x: x**3,
        lambda x: x.clamp(0, 1),
        lambda x: x.clamp_min(0),
        lambda x: x.lerp(x, 0.5),
    ],
)
def test_a_dimension_of_size_one_gets_the_cpus_stride(compute):
    x = randn(1, 2)
    assert compute(x.to("xla").t()).stride() == compute(x.t()).stride()


def test_empty_view_of_an_expanded_tensor_may_be_written():
    assert_matches_cpu(lambda x: x.expand(4, 3)[:, :0].mul_(2), randn(3), grad=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.expand(2, 6).add_(1),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: torch.neg(x[:4], out=x[2:]),
    ],
)
def test_writing_what_is_being_read_raises(write):
    assert_same_error(write, randn(6))


@same_as_cpu
@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("gap", [0, 1])
def test_views_of_a_flat_buffer(device, count, gap):
    flat = randn(count * (6 + gap), seed=0).to(device)
    parts = [part[:6].view(2, 3) for part in flat.split(6 + gap)]
    for scale in (2, 3):
        for n, part in enumerate(parts):
            (part.t() if n % 3 else part).add_(n)
        parts[1].zero_()
        torch_xla.sync()
        flat.mul_(scale)
    return flat, parts


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("write", ["t[1] = 1", "t[::3] = 1", "t.view(2, -1)[:, 1] = 1"])
def test_partial_write_keeps_the_other_bytes(dtype, write):
    """Even those that are no valid bool, or that are denormal or a NaN with a payload."""
    assert_program_matches_cpu(
        [
            "raw = ramp([48], torch.uint8, 1)",
            "raw[4:8] = 0; raw[4] = 1; raw[10:] = 255",
            f"t = raw.view(torch.{dtype})",
            write,
            "read(raw)",
        ]
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("view", ["", "[::2]", ".view(2, -1).t()", ".unfold(0, 2, 1)"])
def test_copy_keeps_every_bit(dtype, view):
    assert_program_matches_cpu(
        [
            "raw = ramp([48], torch.uint8, 1)",
            "raw[:8] = 0; raw[0] = 1; raw[16:24] = 255",
            f"read(raw.view(torch.{dtype}){view}.clone())",
        ]
    )


@pytest.mark.parametrize("first", ["uint8", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("count", [8, 24])
def test_bits_pass_through_any_three_element_sizes(first, count):
    """XLA would merge two casts that follow each other into one that is invalid."""
    others = ["uint8", "int16", "float32", "int64", "complex64"]
    casts = [
        f"t.view(torch.{second}).clone().view(torch.{third}).clone()" for second in others for third in others
    ]
    assert_program_matches_cpu(
        [f"t = ramp([{count}], torch.{first}, 1)", f"all = {', '.join(casts)}", "step()", "[*map(read, all)]"]
    )


@same_as_cpu
def test_storage_is_freed_and_allocated_again(device):
    weight = randn(3, 4, seed=0).to(device)
    row, doubled = weight[1], weight * 2
    weight.untyped_storage().resize_(0)
    torch_xla.sync()
    weight.untyped_storage().resize_(weight.numel() * weight.itemsize)
    weight.copy_(doubled)
    return row, doubled


@same_as_cpu
def test_storage_shrinks_under_a_pending_write(device):
    grid = randn(3, 4, seed=0).to(device)
    grid[0].add_(1)
    grid.untyped_storage().resize_(6 * grid.itemsize)
    return grid.as_strided([6], [1])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x[1:, ::2].mul_(y[1:, ::2]),
        lambda x, y: x.t().diagonal().copy_(y[0, :3]),
        lambda x, y: x.view(-1)[2:8].view(2, 3).t().add_(y[:, :2]),
    ],
)
def test_gradients_flow_through_a_write_to_a_view(write):
    assert_matches_cpu(lambda x, y: (write(x, y), x * 2), randn(3, 4), randn(3, 4))


@same_as_cpu
@pytest.mark.parametrize("made_as", [(36,), (6, 6)])
@pytest.mark.parametrize(
    "shift",
    [
        "x[1:] = x[:-1].clone()",
        "x[:, :5] = x.view(-1)[:30].view(6, 5).clone()",
        "x.view(-1)[6:].view(5, 6)[:, 1:] = x[:5, :5] + 1",
        "x[1:, 1:] = x.t()[:5, :5] * 2",
        "y = x.view(-1).abs(); y.view(6, 6)[:, :5] = x.view(-1).abs()[:30].view(6, 5); x = y.view(6, 6)",
        "x[:, 1:] = x.flip(0)[:, :5]",
        "x.view(-1)[order] = x.view(-1) + 1",
    ],
)
def test_write_of_what_was_read_from_the_same_memory(device, made_as, shift):
    """XLA updates a window in place, and must not do so while it still reads the old elements."""
    names = {"x": randn(*made_as, seed=0).to(device).view(6, 6), "order": torch.arange(35, -1, -1).to(device)}
    results = []
    for _ in range(2):
        exec(shift, names)
        results.append(names["x"][1:, ::2] * 2)
        torch_xla.sync()
    return names["x"], results
