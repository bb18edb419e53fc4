"""Random programs of views and writes give the CPU's bits.

pytest tests/tensor/test_aliasing_random.py --programs 20000 --programs-seed 7 --numprocesses 2
"""

import hypothesis
import pytest
from aliasing_programs import assert_program_matches_cpu, write_program
from hypothesis import strategies

PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_random_programs(part, pytestconfig):
    @hypothesis.seed(pytestconfig.getoption("programs_seed") * PARTS + part)
    @hypothesis.settings(
        max_examples=-(-pytestconfig.getoption("programs") // PARTS),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.randoms(use_true_random=False).map(write_program))
    def check(lines):
        assert_program_matches_cpu(lines)

    check()
