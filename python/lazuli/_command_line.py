"""The `lazuli` command. A subcommand is a module with `HELP`, `add_arguments` and `run`."""

import argparse

import lazuli
from lazuli import doctor
from lazuli.profiling import command as profile
from lazuli.tpu import command as compile_for_tpu

_SUBCOMMANDS = {"profile": profile, "compile": compile_for_tpu, "doctor": doctor}


def main() -> int:
    parser = argparse.ArgumentParser("lazuli", description="Tools for PyTorch programs on XLA devices.")
    parser.add_argument("--version", action="version", version=f"lazuli {lazuli.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.HELP, description=module.HELP))
    options = parser.parse_args()
    status: int = _SUBCOMMANDS[options.subcommand].run(subparsers.choices[options.subcommand], options)
    return status
