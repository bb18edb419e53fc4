"""Running Python in a process of its own, on a disk that the test controls."""

import os
import subprocess
import sys
import textwrap

import pytest


def environment_with(changes):
    """None removes a variable."""
    return {name: str(value) for name, value in {**os.environ, **changes}.items() if value is not None}


def run_python(source, *arguments, under=(), exit_code=0, **environment):
    done = subprocess.run(
        [*under, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=environment_with(environment),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


def with_own_disk(folder, options):
    """The start of a command that alone sees a tmpfs at `folder`. Its limits hold for root too."""
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    return command
