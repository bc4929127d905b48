"""Parses the command lines of the benchmarks."""

import argparse
from collections.abc import Callable, Mapping


def make_parser(docstring: str | None) -> argparse.ArgumentParser:
    """Returns a parser whose `--help` shows the benchmark's docstring as it is written."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def run_parts(docstring: str | None, parts: Mapping[str, Callable[[], None]]) -> None:
    """Runs the parts of a benchmark that the command line names, or all if it names none."""
    parser = make_parser(docstring)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().parts
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; there are {', '.join(parts)}")
    for name in names or parts:
        parts[name]()
