"""Runs a program on PyTorch's CPU, and works out how far another correct device may be from each read.

Each storage has a *noise*: about the most that another order of sums, or another `exp`, changes an element.
It is zero, and the values must be equal, until a line that is not exact has had a part in them.
A line passes on the noise of its operands, times its gain, and adds its own rounding.
"""

import math

import torch

from random_programs.machine import ADAM_EPS, RATE, Machine

# A read may be off by this many times its noise.
MARGIN = 16
LARGEST_VALUE = 2**14


class Undecided(Exception):
    """From here on, correct devices could disagree by too much for the comparison to mean anything."""


def noise_of(tensor):
    return getattr(tensor.untyped_storage(), "noise", 0.0)


def _raise_noise(tensor, noise):
    tensor.untyped_storage().noise = max(noise, noise_of(tensor))


def magnitude(tensor):
    if tensor.dtype == torch.bool or not tensor.numel():
        return 0.0
    return float(tensor.detach().abs().max())


def _rounding(tensor):
    """Of a value near 1. A 16-bit result is computed in float32 and rounded once, so it needs less margin."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return torch.finfo(tensor.dtype).eps / (4 if tensor.itemsize == 2 else 1)


def _gaps_in_order(tensor, dim):
    return tensor.sort(dim).values.diff(dim=dim)


def _lead(tensor, dim):
    """Of the largest element over the next."""
    return tensor.topk(min(2, tensor.shape[dim]), dim).values.diff(dim=dim)


class Oracle(Machine):
    def __init__(self, optimizer):
        super().__init__("cpu", optimizer)
        self.names |= {"gaps_in_order": _gaps_in_order, "lead": _lead}
        self.bounds, self.operands, self.side_targets = [], [], []
        self.begin_gradients()

    def begin_gradients(self):
        self.forward_noise, self.largest_gradient, self.largest_count = 0.0, 1.0, 1

    def run(self, line):
        # oneDNN's filter gradient in bfloat16 can be garbage for an image that is one pixel wide.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            self._run(line)

    def _run(self, line):
        if not line.target:
            return super().run(line)
        named = [self.names.get(name) for name in line.operand_names]
        self.operands = [value for value in named if isinstance(value, torch.Tensor)]
        self.side_targets = []
        self._check_gap(line)
        largest = max([1.0, *map(magnitude, self.operands)])
        super().run(line)
        result = self.names[line.target]
        self.magnitude = magnitude(result)
        if not self.magnitude <= LARGEST_VALUE:
            raise Undecided
        self._pass_noise(line, result, largest)
        if result.grad_fn:
            self.forward_noise = max(self.forward_noise, noise_of(result), _rounding(result))
            self.largest_count = max(self.largest_count, result.numel())
            result.register_hook(self._see_gradient)

    def _check_gap(self, line):
        noise = max(map(noise_of, self.operands), default=0)
        gap = line.gap or (any(x.requires_grad for x in self.operands) and line.gradient_gap)
        if noise and gap:
            with torch.no_grad():
                if (eval(gap, self.names).abs() <= 2 * MARGIN * noise).any():
                    raise Undecided

    def _pass_noise(self, line, result, largest):
        inherited = max(map(noise_of, self.operands), default=0)
        is_view = line.is_assignment and any(
            result.untyped_storage() is x.untyped_storage() for x in self.operands
        )
        if inherited and not _rounding(result) and not line.gap:
            raise Undecided  # A cast to an integer.
        if is_view or (line.is_exact and not inherited) or not _rounding(result):
            return
        gain = eval(line.gain, self.names, {"largest": largest}) if line.gain else 1
        if gain >= 1:
            gain = max(gain, self.magnitude / largest)
        rounding = max(map(_rounding, [result, *([] if line.is_exact else self.operands)]))
        noise = gain * math.hypot(inherited, rounding * largest)
        if MARGIN * noise > max(self.magnitude, 1) / 4:
            raise Undecided
        for tensor in (result, *self.side_targets):
            _raise_noise(tensor, noise)

    def _see_gradient(self, gradient):
        if gradient is not None:
            self.largest_gradient = max(self.largest_gradient, magnitude(gradient))

    def weight(self, *arguments):
        self.operands.append(super().weight(*arguments))
        return self.operands[-1]

    def statistics(self, seed, x):
        self.side_targets = super().statistics(seed, x)
        self.operands += self.side_targets
        return self.side_targets

    def backward(self, seed, *outputs):
        """A gradient is a sum over the elements that shared the weight, of terms that may cancel."""
        super().backward(seed, *outputs)
        noise = max(self.forward_noise, torch.finfo().eps)
        for weight in self.weights.values():
            if weight.grad is not None:
                terms = max(self.largest_count / max(weight.shape[0], 1), 1)
                _raise_noise(
                    weight.grad, noise * max(self.largest_gradient * terms**0.5, magnitude(weight.grad))
                )
        self.begin_gradients()

    def update(self):
        gain = RATE / ADAM_EPS if "adam" in self.optimizer_name else 2 * RATE
        for weight in self.weights.values():
            if weight.grad is not None:
                own = _rounding(weight) * max(magnitude(weight), 1)
                _raise_noise(weight, math.hypot(noise_of(weight), own, gain * noise_of(weight.grad)))
        super().update()

    def read(self, tensor):
        super().read(tensor)
        self.bounds.append(MARGIN * noise_of(tensor))
