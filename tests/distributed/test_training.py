"""Ways to train on several ranks. Each script in ranks/ runs once for each size, and each check is a test."""

import functools

import pytest
from support import TESTS, jobs

SCRIPTS = TESTS / "distributed/ranks"
many_processes, slow = pytest.mark.jobs, pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(script, size):
        folder = tmp_path_factory.mktemp("job")
        return jobs.run_script(SCRIPTS / script, folder, CPU_NUM_DEVICES=size, PJRT_DEVICE="CPU")

    return run


def cases(script, size, mark):
    label = f"{script.removesuffix('.py')}-{size}"
    marks = [pytest.mark.xdist_group(label), mark]
    names = jobs.checks_in(SCRIPTS / script)
    return [pytest.param(script, size, name, marks=marks, id=f"{label}-{name}") for name in names]


@pytest.mark.parametrize(
    ("script", "size", "name"),
    [
        *cases("layers.py", 2, slow),
        *cases("layers.py", 4, many_processes),
        *cases("zero.py", 1, slow),
        *cases("zero.py", 2, slow),
        *cases("zero.py", 4, many_processes),
    ],
)
def test_on_every_rank(run, script, size, name):
    jobs.assert_passed(run(script, size), name, size)
