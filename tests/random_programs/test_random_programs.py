"""A few hundred of the programs, and that their comparison can fail."""

import pytest
import torch
from support import offline
from support.harness import padding, randn

from random_programs import check, machine

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values")

PROGRAMS_PER_TEST = 200


@pytest.mark.backends("executor", "reference")
@pytest.mark.parametrize("first", [0, PROGRAMS_PER_TEST])
def test_programs_match_the_cpu(backend, first):
    report = check.check_programs(range(first, first + PROGRAMS_PER_TEST), [backend])
    assert not report.failures, "\n\n".join(report.failures[:3])
    counts = report.counts
    assert counts["ended_early"] < counts["programs"] / 4
    assert counts["exact"] + counts["within 1e-4"] > 3 * (counts["within 1e-2"] + counts["looser"])


@pytest.mark.backends("executor")
def test_programs_match_with_every_dimension_padded():
    with padding("always"):
        report = check.check_programs(range(PROGRAMS_PER_TEST), ["executor"])
    assert not report.failures, "\n\n".join(report.failures[:3])
    assert report.counts["padded"] > PROGRAMS_PER_TEST * 0.9


@pytest.mark.backends("executor")
def test_programs_match_when_their_changing_sizes_are_padded():
    """While programs are written for a GPU, the executor runs the steps that a GPU would get."""
    with offline.writing():
        report = check.check_programs(range(100), ["executor"], is_changing=True)
    assert not report.failures, "\n\n".join(report.failures[:3])
    assert report.counts["padded"] > 40


@pytest.mark.backends("executor")
def test_weights_that_are_slightly_off_are_found(monkeypatch):
    def update_with_a_fault(self):
        update(self)
        for weight in self.weights.values() if self.device == "xla" else ():
            weight.data.mul_(1.0002)

    update = machine.Machine.update
    monkeypatch.setattr(machine.Machine, "update", update_with_a_fault)
    learning = [seed for seed in range(60) if "update()" in str(check.write_program(seed))]
    failures = check.check_programs(learning, ["executor"]).failures
    assert len(failures) > len(learning) / 2
    assert all(failure.startswith("seed ") and "update()" in failure for failure in failures)


@pytest.mark.backends("executor")
def test_each_kind_of_difference_is_over_the_bound():
    x = randn(3, 4)
    assert check.share_of_bound(x.clone(), x, 0) == 0 and check.share_of_bound(x + 1e-6, x, 1e-5) < 1
    assert check.share_of_bound(x.nextafter(x + 1), x, 0) > 1
    for wrong in x + 2e-5, x.double(), x[:1], x.index_fill(0, torch.tensor(1), torch.nan):
        assert check.share_of_bound(wrong, x, 1e-5) > 1
