"""Checks of many elementwise functions in one program, which spares a compile for each."""

import torch
from support.harness import assert_matches_cpu, count_compiles, special_values

import torch_xla


def assert_each_matches_cpu(functions, *tensors, **options):
    """Each function gets its own copies, so gradients and writes stay apart. "result 3" is the fourth's."""

    def call_each(inputs):
        return [function(*own) for function, own in zip(functions, inputs, strict=True)]

    assert_matches_cpu(call_each, [[tensor.clone() for tensor in tensors] for _ in functions], **options)


def special_pairs(dtype=torch.float32):
    """Broadcast together, these pair every special value with every other."""
    return special_values(dtype)[:, None], special_values(dtype)


def assert_one_program(function, numbers, *tensors):
    """`function(number, *tensors)` gives the CPU's result for each number, and only the first compiles."""

    def check(number):
        actual = function(number, *[tensor.to("xla") for tensor in tensors])
        torch_xla.sync()
        torch.testing.assert_close(actual, function(number, *tensors), check_device=False)

    check(numbers[0])
    with count_compiles() as compiles:
        for number in numbers[1:]:
            check(number)
    assert compiles.count == 0
