"""`linear` as one call, and everything that must still see its composite."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.harness import randn, same_as_cpu
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode


def factors(device, *leading, dtype=torch.float32):
    torch.manual_seed(0)
    return [randn(*shape).to(device, dtype).requires_grad_() for shape in ((*leading, 5), (3, 5), (3,))]


@pytest.mark.parametrize("leading", [(), (4,), (2, 1, 4), (0,)], ids=str)
@same_as_cpu
def test_values_and_gradients(device, leading):
    results = []
    for wanted in itertools.product([True, False], [True, False], [True, False, None]):
        x, weight, bias = (
            t.requires_grad_(bool(w)) for t, w in zip(factors(device, *leading), wanted, strict=True)
        )
        y = F.linear(x, weight, None if wanted[2] is None else bias)
        results += [y, torch.tensor(y.stride())]
        if y.requires_grad:
            # The gradient that comes back is expanded, transposed and contiguous in turn.
            for loss in (y.sum(), y.transpose(0, -1).contiguous().square().sum(), y.sin().sum()):
                results += torch.autograd.grad(
                    loss, [t for t in (x, weight, bias) if t.requires_grad], retain_graph=True
                )
    return [result.contiguous() for result in results]


@same_as_cpu
def test_views_as_operands(device):
    x, weight, bias = factors(device, 4)
    with torch.inference_mode():
        return (
            F.linear(x[1:], weight[1:], bias[1:]),
            F.linear(x[2, 1:], weight[:, 1:]),
            F.linear(bias, weight.t()),
        )


@same_as_cpu
def test_higher_and_batched_and_forward_derivatives(device):
    x, weight, bias = inputs = factors(device, 2, 4)
    y = F.linear(*inputs).sin()
    first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs, retain_graph=True)
    seeds = randn(6, 2, 4, 3).to(device)
    batched = torch.autograd.grad(y, inputs, seeds, is_grads_batched=True, retain_graph=True)
    mapped = torch.vmap(lambda seed: torch.autograd.grad(y, weight, seed, retain_graph=True))(seeds)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x.cos()), weight, bias)).tangent
    return *second, *batched, *mapped, tangent, torch.func.jacrev(F.linear)(*inputs)


@same_as_cpu
def test_a_factor_that_no_gradient_needs_may_be_overwritten(device):
    x, weight, bias = factors(device, 4)
    hidden, fixed = x * 2, weight.detach().clone()
    y = F.linear(hidden, fixed, bias) + F.linear(x.detach(), weight) + F.linear(x[0].detach(), weight, bias)
    with torch.no_grad():
        hidden.zero_(), weight.zero_()
    return torch.autograd.grad(y.square().sum(), (x, weight, bias))


@same_as_cpu
def test_a_mode_sees_the_products(device):
    inputs = factors(device, 4)
    earlier = F.linear(*inputs).sum()
    with FlopCounterMode(display=False) as counter:
        (earlier + F.linear(*inputs).sum()).backward()
    return torch.tensor(counter.get_total_flops())


def test_it_is_one_node_and_refuses_what_does_not_fit():
    x, weight, bias = factors("xla", 2, 4)
    assert [node.variable.shape for node, _ in F.linear(x, weight, bias).grad_fn.next_functions] == [
        t.shape for t in (x, weight, bias)
    ]
    for wrong in ((x, weight.t()), (x, weight, bias[1:]), (x, weight.double()), (x, weight.cpu())):
        with pytest.raises(RuntimeError):
            F.linear(*wrong)
