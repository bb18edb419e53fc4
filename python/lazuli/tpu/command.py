import argparse

HELP = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    raise NotImplementedError
