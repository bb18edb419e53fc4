"""Each check of ranks.py is a test."""

import functools
import pathlib

import pytest
from support import jobs

SCRIPT = pathlib.Path(__file__).with_name("ranks.py")
CHECKS = jobs.checks_in(SCRIPT)
CASES = [
    *((2, "", name) for name in CHECKS),
    *((3, "exact", name) for name in CHECKS if "exact" in name),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = {"XLA_PERSISTENT_CACHE_PATH": tmp_path_factory.mktemp("programs"), "LAZULI_DISK_CACHE_MIB": 100}

    @functools.cache
    def run(size, checks):
        folder = tmp_path_factory.mktemp("job")
        return jobs.run_script(SCRIPT, folder, CPU_NUM_DEVICES=size, CHECKS=checks, **cache)

    return run


@pytest.mark.parametrize(("size", "checks", "name"), CASES)
def test_on_ranks(run, size, checks, name):
    jobs.assert_passed(run(size, checks), name, size)
