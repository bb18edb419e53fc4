"""Random programs of views, writes, reads and step markers, as lines of Python.

A program is run on the CPU as it is written, so that each line is valid and its result is defined: nothing
writes one element twice, or reads memory that it is writing. Arithmetic is on small whole numbers, so every
device must give the same bits.
"""

import contextlib
import math

import torch

import torch_xla

DTYPES = ("float32", "float32", "int32", "int64", "int16", "uint8", "float64", "complex64")
MAX_ELEMENTS = 400

# An operator with only a CPU kernel, which therefore writes through the host fallback.
_library = torch.library.Library("aliasing", "DEF")
_library.define("copy_on_host(Tensor(a!) target, Tensor source) -> Tensor(a!)")
_library.impl("copy_on_host", torch.Tensor.copy_, "CPU")


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Machine:
    """Runs lines on one device and keeps what they read."""

    def __init__(self, device):
        self.device, self.reads, self.tensors = device, [], {}
        helpers = (self.ramp, self.blank, self.resize, self.read, self.step)
        self.globals = {"torch": torch} | {helper.__name__: helper for helper in helpers}

    def run(self, line):
        exec(line, self.globals, self.tensors)

    def ramp(self, shape, dtype, first):
        values = torch.arange(math.prod(shape)).view(shape) + first
        return (values + 1j * (values + 50) if dtype.is_complex else values).to(dtype).to(self.device)

    def blank(self, shape, dtype):
        """Memory that was never written reads as zero on "xla"."""
        return (torch.zeros if self.device == "cpu" else torch.empty)(shape, dtype=dtype, device=self.device)

    def resize(self, tensor, shape):
        old_size = tensor.untyped_storage().nbytes()
        tensor.resize_(shape)
        if self.device == "cpu":
            _bytes_of(tensor)[old_size:] = 0

    def read(self, tensor):
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        values = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        layout = (tensor.dtype, list(tensor.shape), strides if tensor.numel() else None)
        self.reads.append((layout, _bytes_of(values).numpy().tobytes(), values))

    def step(self):
        if self.device != "cpu":
            torch_xla.sync()


def assert_program_matches_cpu(lines):
    cpu, xla = Machine("cpu"), Machine("xla")
    for number, line in enumerate(lines):
        listing = "\n".join(lines[: number + 1])
        cpu.run(line)
        try:
            xla.run(line)
        except Exception as error:
            xla.tensors.clear()  # What did not compile would fail the next program's steps too.
            error.add_note(listing)
            raise
        while cpu.reads:
            (*got, got_values), (*want, want_values) = xla.reads.pop(), cpu.reads.pop()
            if got != want:
                raise AssertionError(f"{listing}\nxla: {got[0]} {got_values}\ncpu: {want[0]} {want_values}")


def _offsets(tensor):
    """Of each element, in bytes."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    places = torch.arange(count).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return (places.flatten() * tensor.itemsize).tolist()


def _overlaps_itself(tensor):
    return len(set(_offsets(tensor))) < tensor.numel()


def _is_tame(tensor):
    """Whether arithmetic on it is exact. Reinterpreted bytes are often denormal or NaN."""
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    is_negative_zero = (tensor == 0) & tensor.signbit()
    return bool(((tensor == tensor.round()) & (tensor.abs() < 2**10) & ~is_negative_zero).all())


class _Writer:
    """Each method that ends in `_line` proposes one line, which is dropped if the CPU rejects it."""

    def __init__(self, random):
        self.random, self.cpu, self.name_count = random, Machine("cpu"), 0

    def between(self, low, high):
        return self.random.randint(low, max(low, high))

    def pick(self, *options):
        return self.random.choice(options)

    def tensor(self):
        name = self.pick(*self.names()[-2:], *self.names())
        return name, self.cpu.tensors[name]

    def assign(self, expression):
        self.name_count += 1
        return f"t{self.name_count} = {expression}"

    def dtype(self):
        return f"torch.{self.pick(*DTYPES)}"

    def shape(self):
        return [self.pick(2, 3, 4, 4, 6, 1) for _ in range(self.pick(1, 2, 2, 3, 3, 4, 0))]

    def factors(self, count):
        shape = []
        for _ in range(self.between(0, 2)):
            shape.append(self.pick(*(n for n in range(1, max(count, 1) + 1) if count % n == 0)))
            count //= shape[-1]
        return [*shape, count]

    def dim(self, tensor):
        return self.between(0, tensor.dim() - 1)

    def bounds(self, size):
        start = self.between(0, size - 1)
        stop = start if self.between(0, 19) == 19 else self.between(start + 1, size)
        return self.pick(":", f"{start}:{stop}", f"{start}:{stop}", f"{start}::{self.between(2, 3)}", start)

    def geometry(self, tensor):
        """Sizes, strides and an offset, which may overlap, within the tensor's storage."""
        shape = self.shape()[:3]
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - 1
        if room < 0:
            raise IndexError("set_ would grow the storage, with memory that the CPU does not initialise")
        strides = []
        for size in shape:
            strides.append(self.between(0, min(room // max(size - 1, 1), 12)))
            room -= strides[-1] * (size - 1)
        return shape, strides, self.between(0, room)

    def view(self, x):
        """A suffix that makes a view of `x`, or with `reshape` perhaps a copy."""
        dim, other = self.dim(x), self.dim(x)
        size = x.shape[dim] if x.dim() else 1

        def index():
            return f"[{', '.join(str(self.bounds(n)) for n in x.shape[: self.between(1, x.dim())]) or '...'}]"

        def flat_part():
            start = self.between(0, x.numel() - 1)
            count = self.between(1, x.numel() - start)
            return f".view(-1)[{start}:{start + count}].view({self.factors(count)})"

        def complex_part():
            return self.pick(".real", ".imag", ".conj()") if x.is_complex() else f".view({self.dtype()})"

        return self.pick(
            *(index, index, index, flat_part, flat_part, complex_part),
            lambda: f".select({dim}, {self.between(0, size - 1)})",
            lambda: f".transpose({dim}, {other})",
            lambda: f".permute({self.random.sample(range(x.dim()), x.dim())})",
            lambda: f".unsqueeze({dim}).expand({[*x.shape[:dim], self.between(1, 3), *x.shape[dim:]]})",
            lambda: f".reshape({self.factors(x.numel())})",
            lambda: f".diagonal({self.between(-1, 1)}, {dim}, {other})",
            lambda: f".unfold({dim}, {self.between(1, size)}, {self.between(1, 3)})",
            lambda: f".as_strided{self.geometry(x)}",
            lambda: f".view({self.dtype()})",
        )()

    def operand(self):
        """A tensor, or an unnamed view of one."""
        text, tensor = self.tensor()
        for _ in range(self.pick(0, 1, 1, 2)):
            suffix = self.view(tensor)
            text, tensor = text + suffix, eval(f"x{suffix}", {"torch": torch, "x": tensor})
        if tensor.numel() > MAX_ELEMENTS or tensor.dim() > 6:
            raise IndexError("too large")
        return text, tensor

    def source_for(self, target):
        """Text for a tame tensor that broadcasts to the target and shares no memory with it."""
        text, source = self.operand()
        if source.numel() >= target.numel() and _is_tame(source) and source.dtype == target.dtype:
            if source.shape != target.shape:
                text += f".reshape(-1)[:{target.numel()}].view({list(target.shape)})"
                source = source.reshape(-1)[: target.numel()]
            is_shared = source.untyped_storage()._cdata == target.untyped_storage()._cdata
            # PyTorch rejects some interleaved views too, and then the line is dropped.
            return text + (".clone()" if is_shared and set(_offsets(source)) & set(_offsets(target)) else "")
        shape = list(target.shape[self.pick(0, 0, 1) :])
        return f"ramp({shape}, {target.dtype}, {self.between(1, 99)})"

    def create_line(self):
        shape, dtype, first = (
            self.pick(self.shape(), self.shape(), [24], [48]),
            self.dtype(),
            self.between(1, 99),
        )
        ramp = f"ramp({shape}, {dtype}, {first})"
        return self.assign(
            self.pick(ramp, ramp, f"blank({shape}, {dtype})", f"{ramp}.new_full({shape}, {first})")
        )

    def view_line(self):
        return self.assign(self.operand()[0])

    def compute_line(self):
        text, tensor = self.operand()
        copies = (".clone()", ".contiguous()", ".detach()", ".data")
        sums = (" + 1", " * 2", f" + {self.source_for(tensor)}") if _is_tame(tensor) else ()
        return self.assign(text + self.pick(*copies, *sums))

    def write_line(self):
        text, target = self.operand()
        fills = (f".fill_({self.between(1, 99)})", ".zero_()")
        if _overlaps_itself(target):
            return text + self.pick(*fills)
        source = self.source_for(target)
        sums = (f".add_({self.between(1, 9)})", ".mul_(2)", f".add_({source})", f".data.sub_({source})")
        line = text + self.pick(*fills, f".copy_({source})", f".copy_({source})", *sums * _is_tame(target))
        if _is_tame(target) and self.between(0, 7) == 7:
            return f"torch.add({source}.expand({list(target.shape)}), 3, out={text})"
        return line

    def host_write_line(self):
        text, target = self.operand()
        if _overlaps_itself(target) or target.is_conj() or target.is_neg():
            return "step()"
        return f"torch.ops.aliasing.copy_on_host({text}, {self.source_for(target)})"

    def foreach_line(self):
        """The entries may overlap one another, and are written in order."""
        operands = [self.operand() for _ in range(self.between(2, 4))]
        if len({x.dtype for _, x in operands}) > 1:
            return "step()"
        texts = [text for text, x in operands if _is_tame(x) and not _overlaps_itself(x)]
        return f"torch._foreach_add_([{', '.join(texts)}], {self.between(1, 9)})"

    def moving_window_line(self):
        """The same step with other bounds, which is how a window's offset becomes an input."""
        text, target = self.operand()
        dim = self.dim(target)
        if _overlaps_itself(target) or not _is_tame(target):
            return "step()"
        width = self.between(1, target.shape[dim] - 1)
        starts = [self.between(0, target.shape[dim] - width) for _ in range(self.between(3, 4))]
        window = f"{text}.narrow({dim}, i, {self.pick(width, f'min(i, {width})')})"
        kept = self.assign(f"{window} + 1")
        body = self.pick(f"{window}.add_(i + 1)", f"{window}.fill_(i)", f"read({window} + 1)", kept)
        return f"for i in {starts}: {body}; step()"

    def rebind_line(self):
        (name, tensor), (text, other) = self.tensor(), self.operand()
        shape, strides, offset = self.geometry(other)
        if tensor.dtype != other.dtype or any(x.is_conj() or x.is_neg() for x in (tensor, other)):
            return f"{name}.data = {text}"
        return self.pick(
            f"{name}.data = {text}",
            f"{name}.set_({text})",
            f"{name}.set_({text}.untyped_storage(), {offset}, {shape}, {strides})",
        )

    def reshape_in_place_line(self):
        name, tensor = self.tensor()
        return self.pick(
            f"resize({name}, {self.shape()})",
            f"{name}.transpose_({self.dim(tensor)}, {self.dim(tensor)})",
            f"{name}.as_strided_{self.geometry(tensor)}",
        )

    def delete_line(self):
        return f"del {self.tensor()[0]}" if self.names()[1:] else "step()"

    def read_line(self):
        return f"read({self.operand()[0]})"

    def step_line(self):
        return "step()"

    def names(self):
        return [name for name in self.cpu.tensors if name.startswith("t")]

    def program(self):
        kinds = (
            *[self.write_line] * 9,
            *[self.view_line] * 4,
            *[self.compute_line] * 3,
            *[self.step_line] * 2,
            *(self.create_line, self.read_line, self.delete_line, self.delete_line, self.rebind_line),
            *(self.reshape_in_place_line, self.moving_window_line, self.host_write_line, self.foreach_line),
        )
        lines = []
        for _ in range(self.between(4, 24)):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                line = (self.pick(*kinds) if lines else self.create_line)()
                self.cpu.run(line)
                lines.append(line)
        return lines + [f"read({name})" for name in self.names()]


def write_program(random):
    return _Writer(random).program()
