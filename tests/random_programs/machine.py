"""A program, and the functions that its lines call."""

import dataclasses
import functools
import math

import torch
import torch.nn.functional as F

import torch_xla

_VALUES = (torch.randn(2**20, generator=torch.Generator().manual_seed(0)) * 0.7).clamp(-2, 2)

# A large eps keeps Adam from magnifying the rounding of a gradient that is nearly zero.
RATE, ADAM_EPS = 2**-5, 2**-2
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=RATE),
    "momentum": functools.partial(torch.optim.SGD, lr=RATE, momentum=0.5, weight_decay=0.25, foreach=True),
    "adam": functools.partial(torch.optim.Adam, lr=RATE, eps=ADAM_EPS),
    "adamw": functools.partial(torch.optim.AdamW, lr=RATE, eps=ADAM_EPS, fused=True),
}


@dataclasses.dataclass
class Line:
    """Python text, and what the oracle must know of it. rules.py explains the fields."""

    text: str
    target: str = ""
    is_exact: bool = True
    gain: str = ""
    gap: str = ""
    gradient_gap: str = ""

    @functools.cached_property
    def code(self):
        return compile(self.text, "<line>", "exec")

    @property
    def is_assignment(self):
        return self.text.startswith(f"{self.target} =")

    @property
    def operand_names(self):
        return [name for name in self.code.co_names if name != self.target or not self.is_assignment]


@dataclasses.dataclass
class Program:
    """The body runs once for each size, which it knows as `n`."""

    sizes: list
    body: list
    optimizer: str | None

    def __str__(self):
        head = [f"# optimizer: {self.optimizer}", f"for n in {self.sizes}:"]
        return "\n".join(head + [f"    {line.text:100} # {number}" for number, line in enumerate(self.body)])


class Machine:
    """Runs lines on one device. `reads` gets what they read, on the CPU."""

    CALLS = "data like positions weight kept statistics backward update read read_gradients hold step"

    def __init__(self, device, optimizer):
        self.device, self.optimizer_name, self.optimizer = device, optimizer, None
        self.reads, self.held, self.weights, self.buffers, self.step_index = [], [], {}, {}, -1
        self.names = {"torch": torch, "F": F} | {name: getattr(self, name) for name in self.CALLS.split()}

    def begin_step(self, size):
        self.names["n"] = size
        self.step_index += 1

    def run(self, line):
        exec(line.code, self.names)

    def finish(self):
        for tensor in (*self.held, *self.weights.values(), *self.buffers.values()):
            self.read(tensor)

    def _values(self, seed, shape):
        count = math.prod(shape)
        if count > len(_VALUES) // 2:
            raise ValueError("too large")
        start = (seed * 7919 + self.step_index * 104729) % (len(_VALUES) // 2)
        return _VALUES[start : start + count].view(shape)

    def data(self, seed, shape, dtype):
        """Other values in each step. One seed in four gives multiples of a half, and so ties and zeros."""
        values = self._values(seed, shape)
        if dtype.is_complex:
            values = torch.complex(values, self._values(seed + 1, shape))
        elif dtype == torch.bool:
            values = values > 0
        elif not dtype.is_floating_point:
            values = (values * 4).round() if dtype.is_signed else (values * 4).round().abs()
        elif seed % 4 == 0:
            values = (values * 2).round() / 2
        return values.to(dtype, copy=True).to(self.device)

    def like(self, seed, tensor):
        return self.data(seed, tensor.shape, tensor.dtype)

    def positions(self, seed, shape, limit, distinct=False):
        if distinct:
            return self._values(seed, [limit]).argsort()[: shape[0]].to(self.device)
        return ((self._values(seed, shape) * 2**20).long() % limit).to(self.device)

    def weight(self, seed, shape=None, fan_in=1):
        """A parameter, made once for each shape. With no shape, the newest one of that seed."""
        if shape is None:
            return next(weight for key, weight in reversed(self.weights.items()) if key[0] == seed)
        key = (seed, *shape)
        if key not in self.weights:
            values = (self._values(seed, shape) * fan_in**-0.5).to(self.device)
            self.weights[key] = values.requires_grad_(self.optimizer_name is not None)
        return self.weights[key]

    def kept(self, seed, shape, dtype):
        """A buffer that lasts from step to step."""
        key = (seed, dtype, *shape)
        if key not in self.buffers:
            self.buffers[key] = self.data(seed, shape, dtype)
        return self.buffers[key]

    def statistics(self, seed, x):
        """A batch norm's running mean and variance."""
        key = (seed + 1, x.dtype, x.shape[1])
        if key not in self.buffers:
            self.buffers[key] = torch.ones(x.shape[1], dtype=x.dtype, device=self.device)
        return self.kept(seed, [x.shape[1]], x.dtype), self.buffers[key]

    def backward(self, seed, *outputs):
        torch.autograd.backward(outputs, [self.like(seed + k, output) for k, output in enumerate(outputs)])

    def update(self):
        weights = list(self.weights.values())
        self.optimizer = self.optimizer or OPTIMIZERS[self.optimizer_name](weights)
        self.optimizer.param_groups[0]["params"] = weights
        self.optimizer.step()
        for weight in weights:
            weight.grad = None

    def read(self, tensor):
        self.reads.append(tensor.detach().to("cpu", copy=True))

    def read_gradients(self):
        for weight in self.weights.values():
            if weight.grad is not None:
                self.read(weight.grad)

    def hold(self, tensor):
        """Keeps it alive, to be read when the program ends."""
        self.held.append(tensor.detach())

    def step(self):
        if self.device != "cpu":
            torch_xla.sync()
