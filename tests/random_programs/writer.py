"""Writes the program of a seed. Each line is tried on the CPU, and dropped if that rejects it."""

import contextlib
import math
import random

import torch

from random_programs import rules
from random_programs.machine import OPTIMIZERS, Line, Program
from random_programs.oracle import Oracle, Undecided

# What PyTorch raises for operands that do not fit.
REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, Undecided)

OTHER_DTYPES = ("float64", "bfloat16", "float16", "int64", "int32", "int16", "uint8", "bool", "complex64")
WIDTHS = (1, 2, 3, 4, 6, 8, 16, 24, 33)


def _kind(tensor):
    if tensor.is_floating_point() or tensor.is_complex():
        return "c" if tensor.is_complex() else "f"
    return "b" if tensor.dtype == torch.bool else "i"


def _overlaps_itself(tensor):
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class _Fields(dict):
    """Chooses what a rule's text asks for, when it asks."""

    def __init__(self, writer, name):
        super().__init__(a=name)
        self.writer, self.tensor = writer, writer.tensor(name)

    def __missing__(self, field):
        writer, tensor, pick = self.writer, self.tensor, self.writer.random.choice
        match field:
            case "t":
                value = writer.new_name()
            case "b" | "c":
                value = writer.partner(self["a"], tensor.dtype)
            case "m":
                value = writer.partner(self["a"], torch.bool)
            case "d" | "e":
                value = pick(range(tensor.dim()))
            case "k":
                value = pick(WIDTHS)
            case "j":
                value = pick((1, 2))
            case "s":
                value = writer.new_seed()
            case "x":
                value = pick((0.5, -0.75, 1.25, 2, -1))
            case "dtype":
                value = writer.dtype()
            case "to":
                value = "" if tensor.dtype == torch.float32 else f".to({tensor.dtype})"
        self[field] = value
        return value


class _Writer:
    def __init__(self, seed, is_changing):
        self.random = rng = random.Random(seed)
        self.is_large = rng.random() < 0.02  # Enough for several threads.
        self.dtypes = ["float32"] * 2 + rng.sample(OTHER_DTYPES, rng.choice((0, 0, 1, 2, 3)))
        self.ranks = rng.choice(((2,), (2,), (3,), (4,), (4,), (1, 2, 3, 4)))
        # The first size is none of the widths, so shapes that are equal in that step are so in each.
        first = rng.choice((37, 53, 67) if self.is_large else (5, 7, 11, 13, 19))
        later = [rng.choice((first, rng.randint(3, first + 9))) for _ in range(rng.choice((0, 1, 1, 2, 3)))]
        if is_changing:  # Two sizes are exact. The others are padded, and mostly share a program.
            later = rng.sample([size for size in range(3, first + 10) if size != first], 4) + later
        optimizer = rng.choice(list(OPTIMIZERS)) if rng.random() < 0.4 else None
        self.program = Program([first, *later], [], optimizer)
        self.oracle = Oracle(optimizer)
        self.oracle.begin_step(first)
        self.live, self.unused, self.weight_seeds, self.saved, self.count = [], set(), [], [], 0
        self.awaits_backward = optimizer is not None

    def tensor(self, name):
        return self.oracle.names[name]

    def new_name(self):
        self.count += 1
        return f"t{self.count}"

    def new_seed(self):
        return self.random.randrange(10_000)

    def dtype(self):
        return f"torch.{self.random.choice(self.dtypes)}"

    def chance(self, probability):
        return self.random.random() < probability

    def emit(self, text, *arguments, **options):
        line = Line(text, *arguments, **options)
        self.oracle.run(line)
        result = self.tensor(line.target) if line.target else None
        if line.target and line.target not in self.live:
            if not 0 < result.numel() <= (300_000 if self.is_large else 12_000) or not 0 < result.dim() <= 4:
                raise ValueError("out of bounds")
            self.live.append(line.target)
        self.program.body.append(line)
        self.unused -= set(line.operand_names)
        if line.target:
            self.unused.add(line.target)
            if result.requires_grad:
                self.saved += [operand.untyped_storage() for operand in (result, *self.oracle.operands)]
        return line.target

    def assign(self, expression):
        name = self.new_name()
        return self.emit(f"{name} = {expression}", name)

    def create(self, rank=None):
        rank, pick = rank or self.random.choice(self.ranks), self.random.choice
        if self.is_large:
            shape = ([2000], [2000], [40, 48], [2, 32, 24])[rank - 1]
        else:
            shape = [pick(WIDTHS[: 3 if rank == 4 else 4]), pick(WIDTHS), pick(WIDTHS[1:6])][-(rank - 1) :]
        shape = [*map(str, shape)]
        if rank == 1:
            shape = [f"n * {shape[0]}"]
        elif self.chance(0.25) and not self.is_large:
            shape.append(str(pick(WIDTHS[1:6])))
        else:
            shape.insert(2 if rank == 4 else pick((0, 0, rank - 1)), "n")
        arguments = f"{self.new_seed()}, [{', '.join(shape)}]"
        if self.awaits_backward and self.chance(0.3):
            return self.assign(f"weight({arguments})")
        return self.assign(f"{pick(('data', 'data', 'kept'))}({arguments}, {self.dtype()})")

    def partner(self, name, dtype):
        shape = self.tensor(name).shape
        fitting = [
            other
            for other in self.live
            if (self.tensor(other).shape, self.tensor(other).dtype) == (shape, dtype)
        ]
        if self.chance(0.85):
            fitting = [other for other in fitting if other != name]
        if fitting and self.chance(0.9):
            return self.random.choice(fitting)
        source = self.random.choice(("data", "kept"))
        return self.assign(f"{source}({self.new_seed()}, {name}.shape, {dtype})")

    def can_write(self, tensor):
        is_saved = self.awaits_backward and any(tensor.untyped_storage() is storage for storage in self.saved)
        is_weight = any(tensor.untyped_storage() is w.untyped_storage() for w in self.oracle.weights.values())
        return not (tensor.requires_grad or is_saved or is_weight or _overlaps_itself(tensor))

    def apply(self, family, name=None):
        """Adds a line of the family, on `name` or else on a recent tensor. Returns its target, or None."""
        for _ in range(4):
            operand = name or self.random.choice(self.live[-2:] * 2 + self.live)
            tensor = self.tensor(operand)
            fitting = [rule for rule in family if _kind(tensor) in rule.kinds and tensor.dim() in rule.ranks]
            if fitting and (family is not rules.WRITES or self.can_write(tensor)):
                with contextlib.suppress(*REJECTIONS):
                    return self.apply_rule(self.random.choice(fitting), operand)
        return None

    def apply_rule(self, rule, name):
        fields = _Fields(self, name)
        if not eval(rule.needs.format_map(fields), self.oracle.names):
            raise ValueError(rule.needs)
        text, *notes = (
            part.format_map(fields) for part in (rule.text, rule.gain, rule.gap, rule.gradient_gap)
        )
        if "t" not in fields:
            self.check_sources(name, [fields[field] for field in "bcm" if field in fields])
        target = self.emit(text, fields.get("t", name), rule.is_exact, *notes)
        if "weight(" in text:
            self.weight_seeds.append(fields["s"])
        return self.rescale(target)

    def check_sources(self, target, sources):
        for source in map(self.tensor, sources):
            if source.requires_grad or source.untyped_storage() is self.tensor(target).untyped_storage():
                raise ValueError("PyTorch's result would be undefined, or the target would join the graph")

    def rescale(self, name):
        """Keeps values near 1, so that one bound suits all the elements of a tensor."""
        tensor, size = self.tensor(name), self.oracle.magnitude
        if _kind(tensor) == "i" and size > 10:
            scaled, operation, gain = self.new_name(), "% 7", ""
        elif _kind(tensor) in "fc" and size > 4:
            gain = str(2.0 ** -math.ceil(math.log2(size / 2)))
            scaled, operation = self.new_name(), f"* {gain}"
        else:
            return name
        self.emit(f"{scaled} = {name} {operation}", scaled, gain=gain)
        self.forget([name])
        return scaled

    def forget(self, names):
        if names:
            self.emit(f"del {', '.join(names)}")
            self.live = [name for name in self.live if name not in names]

    def forget_most(self):
        """A result that is alive at a cut is stored. Only the others can be fused away or overwritten."""
        share = self.random.choice((0.5, 0.8, 1))
        self.forget([name for name in self.live[:-1] if name not in self.unused and self.chance(share)])

    def chain(self):
        family, name = self.random.choice((rules.CHAIN, rules.ELEMENTWISE)), None
        for _ in range(self.random.choice((3, 3, 6, 6, 12, 40))):
            name = self.apply(family, name if self.chance(0.8) else None)

    def layer(self):
        images = [name for name in self.live if self.tensor(name).dim() == 4]
        name = (
            self.apply(rules.IMAGES, images[-1]) if images and self.chance(0.6) else self.apply(rules.LAYERS)
        )
        while name and self.chance(0.5):
            name = self.apply(rules.EPILOGUES, name)

    def old_weight(self):
        """Something pending that reads a weight, which an update may then overwrite."""
        if self.weight_seeds:
            use = self.random.choice((".clone()", " * 2", ".flip(0)", ".t().clone()"))
            self.assign(f"weight({self.random.choice(self.weight_seeds)}).detach(){use}")

    def cut(self):
        self.forget_most()
        self.emit(self.random.choice(("step()", f"read({self.random.choice(self.live)})")))

    def learn(self):
        outputs = [
            name for name in self.live if self.tensor(name).grad_fn and _kind(self.tensor(name)) == "f"
        ]
        outputs = [name for name in outputs if name in self.unused] or outputs[-1:]
        self.awaits_backward = False
        if outputs:
            self.emit(f"backward({self.new_seed()}, {', '.join(outputs)})")
            for action in self.random.sample(
                (self.old_weight, self.forget_most, self.forget_most, self.cut), 2
            ):
                action()
            self.emit(self.random.choice(("update()", "read_gradients(); update()")))

    def write(self):
        families = (rules.ELEMENTWISE, rules.VIEWS, rules.MOVES, rules.REDUCTIONS, rules.WRITES, rules.WRITES)
        actions = [lambda family=family: self.apply(family) for family in families] * 2
        actions += [self.layer] * 4 + [self.chain, self.create, self.cut, self.old_weight]
        plan = self.random.choices(actions, k=self.random.randint(3, 16))
        if self.awaits_backward:
            plan = [self.layer, *plan]
            plan.insert(len(plan) - self.random.choice((0, 0, 2)), self.learn)
        while not self.live:
            with contextlib.suppress(*REJECTIONS):
                self.create()
        for action in plan:
            with contextlib.suppress(*REJECTIONS):
                action()
        self.forget_most()
        ending = [f"{self.random.choice(('read', 'read', 'hold'))}({name})" for name in self.live]
        self.random.shuffle(ending)
        if self.chance(0.7):
            ending.insert(self.random.choice((0, len(ending))), "step()")
        self.program.body += map(Line, ending)
        return self.program


def write_program(seed, is_changing=False):
    return _Writer(seed, is_changing).write()
