"""Slices that move or change size give the CPU's results, and on XLA stop compiling."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback, randn
from torch import nn

import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

HEIGHT, WIDTH = 11, 13
# Three ordinary boxes to learn from and one to settle, then the awkward ones.
WARM_BOXES = [(1, 4, 2, 9), (3, 8, 1, 5), (2, 9, 6, 8), (5, 7, 3, 12)]
AWKWARD_BOXES = [
    *[(4, 4, 2, 7), (2, 6, 5, 5), (3, 3, WIDTH, WIDTH), (0, 0, 0, 0)],
    *[(3, 4, 2, 9), (2, 7, 12, 13), (10, 11, 0, 1), (0, HEIGHT, 3, 6), (2, 5, 0, WIDTH), (0, 1, 0, WIDTH)],
]
# Their strides do not tell that these two belong with the others, so they may get programs of their own.
WHOLE, PAST_THE_END = (0, HEIGHT, 0, WIDTH), (HEIGHT, HEIGHT, WIDTH, WIDTH)


def compile_count():
    return met.counter_value("UncachedCompile") or 0


def run_loop(body, make_state, arguments, settled_after):
    """Calls `body` on both devices, a step for each argument, and counts the compiles after the first few."""
    cpu_state = make_state()
    xla_state = [tensor.to("xla") for tensor in cpu_state]
    for number, argument in enumerate(arguments):
        if number == settled_after:
            settled = compile_count()
        with no_fallback():
            kept = body(*xla_state, argument)
        torch_xla.sync()
        expected = body(*cpu_state, argument)
        for got, want in zip([kept, *xla_state], [expected, *cpu_state], strict=True):
            if want is not None:
                torch.testing.assert_close(got.cpu(), want, msg=lambda text, at=argument: f"{at}: {text}")
    return compile_count() - settled


# ---- Slices that change size ----


def cutmix(images, order, box):
    images[:, :, box[0] : box[1], box[2] : box[3]] = images[order, :, box[0] : box[1], box[2] : box[3]]


def cutmix_with_a_named_patch(images, order, box):
    y0, y1, x0, x1 = box
    patch = images[order, :, y0:y1, x0:x1]
    images[:, :, y0:y1, x0:x1] = patch
    return patch


def cutmix_by_flipping(images, _, box):
    y0, y1, x0, x1 = box
    images[..., y0:y1, x0:x1] = images.flip(0)[..., y0:y1, x0:x1]
    images[..., y0:y1, x0:x1] = images[..., y0:y1, x0:x1].roll(1, 0).flip(1)


def cutmix_from_a_smaller_tensor(images, order, box):
    y0, y1, x0, x1 = box
    images[:2, :, y0:y1, x0:x1] = images[2:, :, y0:y1, x0:x1].index_select(0, order[:2] % 2)


def paste_elsewhere(images, _, box):
    y0, y1, x0, x1 = box
    source = F.pad(images, (1, 0, 0, 2))
    images[..., y0:y1, x0:x1] = source[..., : y1 - y0, : x1 - x0]


def cutout(images, _, box):
    y0, y1, x0, x1 = box
    images[:, :, y0:y1, x0:x1] = y0 / 4


def cutout_by_mask(images, _, box):
    y0, y1, x0, x1 = box
    mask = torch.ones(HEIGHT, WIDTH, device=images.device)
    mask[y0:y1, x0:x1].zero_()
    return images * mask


def erase_with_colours_from_the_host(images, _, box):
    y0, y1, x0, x1 = box
    images[..., y0:y1, x0:x1].copy_(torch.tensor([x0, 0.5, 2.0])[:, None, None])


def arithmetic(images, order, box):
    y0, y1, x0, x1 = box
    images[:, :, y0:y1, x0:x1] += x0
    patch = images[:, :, y0:y1, x0:x1]
    patch.mul_(order.view(-1, 1, 1, 1) / 4).clamp_(-2, y1)


def blend(images, order, box):
    y0, y1, x0, x1 = box
    weight = (y0 + 1) / 16
    mixed = weight * images[..., y0:y1, x0:x1] + (1 - weight) * images[order][..., y0:y1, x0:x1].double()
    images[..., y0:y1, x0:x1] = torch.where(mixed > 0, mixed, mixed.tanh()).float()
    return mixed


def each_sample_has_a_box(images, _, box):
    y0, y1, x0, x1 = box
    for sample in range(3):
        images[sample, :, y0:y1, min(x0 + sample + 1, x1) : x1] *= -1.5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "body",
    [
        cutmix,
        cutmix_with_a_named_patch,
        cutmix_by_flipping,
        cutmix_from_a_smaller_tensor,
        paste_elsewhere,
        cutout,
        cutout_by_mask,
        erase_with_colours_from_the_host,
        arithmetic,
        blend,
        each_sample_has_a_box,
    ],
)
def test_resizing_slice(body, layout, backend):
    def make_state():
        return [randn(4, 3, HEIGHT, WIDTH).contiguous(memory_format=layout), torch.tensor([2, 0, 3, 1])]

    compiles = run_loop(body, make_state, WARM_BOXES + AWKWARD_BOXES, len(WARM_BOXES))
    assert compiles == 0 or backend != "xla"  # The executor prepares a program for each size.
    assert run_loop(body, make_state, [WHOLE, PAST_THE_END] * 3, 4) == 0


def test_resizing_range_of_a_vector(backend):
    def body(track, bounds):
        track[bounds[0] : bounds[1]] += bounds[0]

    ranges = [(3, 9), (20, 22), (5, 30), (7, 8), (1, 39), (40, 40), (0, 17), (39, 40), (3, 9)]
    assert run_loop(body, lambda: [randn(40)], ranges, 4) == 0 or backend != "xla"


def test_values_outside_the_slice_raise_nothing():
    def body(numbers, divisors, end):
        numbers[:end] //= divisors[:end]

    run_loop(
        body, lambda: [torch.arange(90, 99), torch.tensor([1, 2, 1, 3, 1, 2, 0, 0, 0])], [2, 3, 4, 5, 6], 0
    )


@pytest.mark.backends("xla")
def test_errors_name_the_slice_and_not_its_frame():
    x = randn(9, 12).to("xla")
    for width in (2, 3, 4, 5):
        x[:, :width].add_(x[:, 6 : 6 + width])
        torch_xla.sync()
    with pytest.raises(RuntimeError, match=r"cannot broadcast \[9, 3\] with \[9, 4\]"):
        x[:, :3].add_(x[:, 6:10])


def test_slice_that_is_needed_at_its_own_size():
    """Compiles once for each size, wherever it lies."""

    def body(data, bounds):
        return (data[bounds[0] : sum(bounds)] * 2).sum(0)

    places = [(start, size) for start in range(1, 9) for size in (2, 3, 5)]
    assert run_loop(body, lambda: [randn(20, 3)], places, 12) == 0


def random_statement(rng, rank):
    """A line over `a`, `b` and a kept slice `kept`, where BOX and OTHER are boxes of one size."""
    source = rng.choice(
        [
            *("b[BOX]", "b[OTHER]", "a[OTHER].clone()", "a[BOX] * 2", "b[BOX] - a[OTHER]", "b[OTHER].abs()"),
            *(
                "torch.full_like(a[BOX], 3)",
                "b[BOX].double().to(a.dtype)",
                "a[BOX].flip(0)",
                "b[BOX].to('cpu', copy=True)",
            ),
            f"b[BOX].roll(1, {rng.randrange(rank)})",
            f"b[BOX].sum({rng.randrange(rank)}, keepdim=True)",
        ]
    )
    return f"kept = {source}; " + rng.choice(
        [
            *("a[BOX] = kept", "a[OTHER] = kept", "a[BOX] += kept.to(a.device)", "b[OTHER] = 7"),
            *("kept += 1; a[BOX] = kept", "kept = kept.clone(); kept[..., :1] = 5", "kept = kept.mT + 1"),
        ]
    )


@pytest.mark.parametrize("resizes", [True, False])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SLICE_PROGRAMS", 8))))
def test_random_boxes_of_random_views(seed, resizes):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 6, 7]) for _ in range(rng.randint(2, 4))]
    order = rng.sample(range(len(shape)), len(shape))
    view = f".permute({order})" + rng.choice(["", "", "[..., ::2]", "[1:]", ".unsqueeze(1)"])
    sizes = eval(f"torch.empty({shape}){view}").shape
    moving = rng.sample(range(len(sizes)), rng.randint(1, 2))
    statement = random_statement(rng, len(sizes))

    def draw_lengths():
        return [rng.randint(0, size) if dim in moving else size for dim, size in enumerate(sizes)]

    fixed_lengths = draw_lengths()

    def draw_boxes():
        lengths = draw_lengths() if resizes else fixed_lengths
        starts = [[rng.randint(0, size - n) for size, n in zip(sizes, lengths, strict=True)] for _ in "ab"]
        return [tuple(slice(s, s + n) for s, n in zip(row, lengths, strict=True)) for row in starts]

    def body(first, second, boxes):
        names = {"torch": torch, "first": first, "second": second, "BOX": boxes[0], "OTHER": boxes[1]}
        exec(f"a, b = first{view}, second{view}; {statement}", names)
        return names["kept"]

    def make_state():
        return [randn(*shape, dtype=torch.int32).float() for _ in "ab"]

    run_loop(body, make_state, [draw_boxes() for _ in range(10)], 0)


# ---- Slices that only move ----


def crop(images, _, at):
    return F.avg_pool2d(images[:, :, at % 4 : at % 4 + 8, at // 4 : at // 4 + 8], 2)


def crop_each_sample(images, _, at):
    return torch.stack([images[i, :, (at + i) % 7 :, at % 5 :][:, :4, :4] for i in range(4)])


def strided_crop(images, _, at):
    images[:, :, at % 3 :: 3, at % 5 :: 2][..., :3, :4] -= 1


def write_row(_, rows, at):
    rows[at] = rows[at - 1] + at
    return rows.sum(0)


def write_column(images, _, at):
    images[..., at % WIDTH] *= 2


def write_many_rows(_, rows, at):
    for i in range(12):
        rows[at + i] = float(i)
    rows[at : at + 12] += 1
    return rows.sum(0)


def overlapping_ranges(_, rows, at):
    rows.view(-1)[3 * at : 3 * at + 20] += 1


def overlapping_read(_, rows, at):
    return rows.view(-1)[at : at + 9].unfold(0, 3, 1) * 2


def shift(images, _, at):
    return images.roll((at, -at), (2, 3))


@pytest.mark.parametrize(
    "body",
    [
        crop,
        crop_each_sample,
        strided_crop,
        write_row,
        write_column,
        write_many_rows,
        overlapping_ranges,
        overlapping_read,
        shift,
    ],
)
def test_sliding_slice(body):
    places = [1, 14, 6, 9, 1, 2, 3, 15, 4, 8, 8, 13, 5, 12]
    assert run_loop(body, lambda: [randn(4, 3, HEIGHT, WIDTH), randn(30, 5)], places, 4) == 0


@pytest.mark.parametrize("shape", [(40000,), (200, 200)])
def test_sliding_slice_written_from_one_that_it_overlaps(shape):
    def body(x, starts):
        source, target = ((..., slice(start, start + shape[-1] - 9)) for start in starts)
        x[target] = x[source] + 1

    assert run_loop(body, lambda: [randn(*shape)], [(0, 3), (1, 2), (5, 0), (2, 9), (4, 4), (0, 1)], 3) == 0


def test_moving_index_into_a_new_buffer():
    buffer, value = torch.empty(50, 3, device="xla"), torch.ones(3).to("xla")
    for index in range(50):
        if index == 3:
            settled = compile_count()
        buffer[index] = value * index
        torch_xla.sync()
    assert compile_count() == settled
    assert torch.equal(buffer.cpu(), torch.arange(50.0)[:, None].expand(50, 3))


def test_clearing_the_cache_forgets_programs_and_motion():
    def compiles_of_loop():
        return run_loop(write_row, lambda: [randn(1), randn(30, 5)], [1, 14, 6, 9], 0)

    first = compiles_of_loop()
    assert first > 1 and compiles_of_loop() == 0
    xr.clear_computation_cache()
    assert compiles_of_loop() == first


def test_slices_that_stay_put_are_part_of_the_program():
    x = randn(3, 17).to("xla")
    for _ in range(3):
        total = sum(x[:, column] for column in range(17))
        assert "dynamic" not in lazuli.runtime.stablehlo([total])
        torch_xla.sync()


# ---- Whole loops ----


def train_with_cutmix(device, steps):
    torch.manual_seed(0)
    rng = random.Random(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6 * 9 * 11, 5)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for step in range(steps):
        images, labels = torch.randn(8, 3, HEIGHT, WIDTH).to(device), torch.randint(5, (8,)).to(device)
        if rng.random() < 0.6:
            order = torch.randperm(8).to(device)
            rows, columns = (sorted(rng.choices(range(size + 1), k=2)) for size in (HEIGHT, WIDTH))
            y0, y1, x0, x1 = WHOLE if step % 25 == 0 else rows + columns
            images[:, :, y0:y1, x0:x1] = images[order, :, y0:y1, x0:x1]
            weight = 1 - (y1 - y0) * (x1 - x0) / (HEIGHT * WIDTH)
            scores = model(images)
            loss = F.cross_entropy(scores, labels) * weight + F.cross_entropy(scores, labels[order]) * (
                1 - weight
            )
        else:
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        xm.optimizer_step(optimizer)
        schedule.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def test_cutmix_loop_with_no_marker(backend):
    before = compile_count()
    with no_fallback():
        weights = train_with_cutmix("xla", 200)
    assert compile_count() - before <= 10 or backend != "xla"
    torch.testing.assert_close(weights, train_with_cutmix("cpu", 200), rtol=1e-4, atol=1e-5)


# ---- Operators whose values depend on the size ----


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.l1_loss]
)
def test_gradient_of_a_loss_on_a_resizing_slice(loss, reduction):
    def gradient(predictions, targets, length):
        leaf = predictions.clone().requires_grad_()
        loss(leaf[:length], targets[:length], reduction=reduction).sum().backward()
        return leaf.grad

    run_loop(gradient, lambda: [randn(32, 4).sigmoid(), randn(32, 4).sigmoid()], [5, 7, 3, 9, 1], 0)


def test_a_single_bfloat16_divisor_from_a_resizing_slice():
    def quotient(a, b, length):
        return torch.div(a[:length], b[:length], rounding_mode="trunc").long()

    # 148.8 is rounded to 149 before it is truncated, unless there is a single divisor.
    operands = [torch.full((20,), value, dtype=torch.bfloat16) for value in (150, 1.0078125)]
    run_loop(quotient, lambda: operands, [5, 7, 3, 1], 0)
