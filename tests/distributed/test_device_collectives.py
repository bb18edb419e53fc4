"""Collectives among the devices of one process. Each `check_` function runs in a child with four devices."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.devices import checks_of, run_checks

import torch_xla.debug.metrics as met
from lazuli import device_collectives as collectives
from lazuli import runtime

REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}

pytestmark = pytest.mark.xdist_group(__name__)  # Its tests share a child process.


def spread(hosts, devices):
    return [host.to(f"xla:{index}") for host, index in zip(hosts, devices, strict=True)]


def samples(count, shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    hosts = [torch.randint(0, 4, shape).to(dtype) for _ in range(count)]
    return [host + 1j * host.flip(0) for host in hosts] if dtype.is_complex else hosts


def expect(results, tensors, expected):
    assert [result.device for result in results] == [tensor.device for tensor in tensors]
    for result, wanted in zip(results, expected, strict=True):
        assert result.is_contiguous() and not result.requires_grad
        torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def expect_reductions(tensors, hosts, op):
    total = functools.reduce(REDUCTIONS[op], hosts)
    expect(collectives.all_reduce(tensors, op), tensors, [total] * len(hosts))
    expect(collectives.reduce_scatter(tensors, op), tensors, total)


def expect_moves(tensors, hosts):
    count, stacked = len(hosts), torch.stack(hosts)
    expect(collectives.all_gather(tensors), tensors, [stacked] * count)
    expect(collectives.all_to_all(tensors), tensors, stacked.transpose(0, 1))
    expect(collectives.broadcast(tensors, count - 1), tensors, [hosts[-1]] * count)
    shifted = collectives.permute(tensors, [(i, i + 1) for i in range(count - 1)])
    expect(shifted, tensors, [torch.zeros_like(hosts[0]), *hosts[:-1]])
    for tensor, host in zip(tensors, hosts, strict=True):
        assert torch.equal(tensor.cpu(), host)


def check_any_devices_in_any_order():
    for devices in ([2], [3, 1], [2, 0, 3], range(runtime.device_count())):
        hosts = samples(len(devices), (len(devices), 5))
        expect_moves(spread(hosts, devices), hosts)
        expect_reductions(spread(hosts, devices), hosts, "sum")


def check_every_reduction_and_kind_of_dtype():
    for dtype, ops in {
        torch.bool: REDUCTIONS,
        torch.int64: REDUCTIONS,
        torch.uint8: ["sum"],
        torch.bfloat16: ["sum", "mul", "max"],
        torch.float16: ["sum"],
        torch.complex64: ["sum", "mul"],
    }.items():
        hosts = samples(3, (3, 4), dtype)
        tensors = spread(hosts, range(3))
        expect_moves(tensors, hosts)
        for op in ops:
            expect_reductions(tensors, hosts, op)


def check_nan_and_signed_zero_survive():
    hosts = [torch.tensor([float("nan"), -0.0]), torch.tensor([1.0, float("nan")])]
    tensors = spread(hosts, [0, 1])
    expect_reductions(tensors, hosts, "min")
    expect_reductions(tensors, hosts, "max")
    for copy in collectives.broadcast(tensors, 0):
        assert torch.equal(copy.cpu().view(torch.int32), hosts[0].view(torch.int32))


def check_pending_strided_filled_scalar_and_empty_tensors():
    a, b = samples(2, (4, 6))
    weight = a.to("xla:0").requires_grad_()
    tensors = [(weight * 2)[:3, ::3], b.to("xla:1").t()[1:4, :2], torch.full((3, 2), 7.0, device="xla:2")]
    expect_moves(tensors, [(a * 2)[:3, ::3], b.t()[1:4, :2], torch.full((3, 2), 7.0)])

    hosts = [torch.tensor(2), torch.tensor(5)]
    scalars = [hosts[0].to("xla:0"), torch.full((), 5, device="xla:1")]
    expect(collectives.all_reduce(scalars, "sum"), scalars, [torch.tensor(7)] * 2)
    expect(collectives.all_gather(scalars), scalars, [torch.stack(hosts)] * 2)
    expect(collectives.broadcast(scalars, 0), scalars, [hosts[0]] * 2)
    expect(collectives.permute(scalars, [(0, 1), (1, 0)]), scalars, hosts[::-1])
    expect(collectives.permute(scalars, [(1, 1)]), scalars, [torch.tensor(0), hosts[1]])
    expect(collectives.permute(scalars, []), scalars, [torch.tensor(0)] * 2)

    hosts = samples(2, (2, 0))
    expect_moves(spread(hosts, [0, 1]), hosts)
    expect_reductions(spread(hosts, [0, 1]), hosts, "max")


def check_a_loop_of_steps_and_collectives_stays_in_order_and_stops_compiling():
    hosts = samples(2, (64, 64), torch.int64)
    tensors = spread(hosts, [1, 2])
    for step in range(6):
        if step == 2:
            met.clear_all()
        for tensor in tensors:
            tensor.add_(step)
            runtime.end_step(index=tensor.device.index)
        totals = collectives.all_reduce(tensors, "sum")
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.mul_(2).sub_(total)
        hosts = [2 * (host + step) - (sum(hosts) + 2 * step) for host in hosts]
    assert met.counter_value("UncachedCompile") is None and met.metric_data("CollectiveTime")[0] == 4
    expect(tensors, tensors, hosts)


def check_threads_on_overlapping_devices():
    def work(devices):
        for step in range(40):
            tensors = [torch.full((100,), step, device=f"xla:{index}") + index for index in devices]
            total = torch.full((100,), step * len(devices) + sum(devices))
            expect(collectives.all_reduce(tensors, "sum"), tensors, [total] * len(devices))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [[0, 1, 2], [2, 1, 0], [3, 1]]))


def check_an_error_in_a_step_is_raised_and_harms_nothing():
    tensors = spread(samples(2, (3,)), [0, 1])
    with pytest.raises(IndexError, match="out of"):
        collectives.all_gather([tensors[0], tensors[1][torch.tensor([0, 1, 9]).to("xla:1")]])
    expect(collectives.broadcast(tensors, 1), tensors, [tensors[1].cpu()] * 2)


def check_bad_arguments():
    a, b = pair = spread(samples(2, (3,)), [0, 1])
    for error, message, function, *arguments in [
        (RuntimeError, "at least one tensor", collectives.all_gather, []),
        (RuntimeError, "two of the tensors are on xla:0", collectives.all_gather, [a, b, a]),
        (RuntimeError, "got one on cpu", collectives.all_gather, [a, b.cpu()]),
        (
            RuntimeError,
            r"float32\[3\] on xla:0, but float32\[2\] on xla:1",
            collectives.all_gather,
            [a, b[:2]],
        ),
        (RuntimeError, "more than 16 dimensions", collectives.all_gather, [a.view([3] + [1] * 15)]),
        (RuntimeError, "all_reduce: the reduction is 'mean'", collectives.all_reduce, pair, "mean"),
        (RuntimeError, "'or' is not defined for float32", collectives.all_reduce, pair, "or"),
        (RuntimeError, r"needs 2 rows.* is \[3\]", collectives.reduce_scatter, pair, "sum"),
        (RuntimeError, r"needs 2 rows.* is \[\]", collectives.all_to_all, [a[0], b[0]]),
        (IndexError, "root 2 is not a position", collectives.broadcast, pair, 2),
        (IndexError, "target -1 is not a position", collectives.permute, pair, [(0, -1)]),
        (RuntimeError, "1 is the target of two pairs", collectives.permute, pair, [(0, 1), (1, 1)]),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)


def gather_on_two_assignments():
    for devices in [2, 1], [0, 2]:
        hosts = samples(2, (3,))
        tensors = spread(hosts, devices)
        expect(collectives.all_gather(tensors), tensors, [torch.stack(hosts)] * 2)


def expect_two_loads():
    assert met.counter_value("PersistentCacheHit") == 2 and met.counter_value("UncachedCompile") is None


@pytest.mark.backends("xla")
def test_a_second_process_loads_them_from_the_disk_cache(tmp_path):
    cache = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path), "LAZULI_DISK_CACHE_MIB": "100"}
    for names in ["gather_on_two_assignments"], ["gather_on_two_assignments", "expect_two_loads"]:
        outcomes = run_checks(sys.modules[__name__], 3, names, **cache)
        assert not any(outcomes.values()), "\n".join(outcomes.values())


CHECKS = checks_of(sys.modules[__name__])


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(sys.modules[__name__], 4, CHECKS)


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_devices(outcomes, name):
    assert not outcomes[name], outcomes[name]
