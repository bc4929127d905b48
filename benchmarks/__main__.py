"""Lists the benchmarks by folder, each with its command and what it measures.

The text comes from the modules' docstrings. They are parsed and not imported, so the list is quick
and needs none of the benchmarks' dependencies.
"""

import ast
import re
import textwrap
from pathlib import Path

_COMMAND = re.compile(r"^python -m benchmarks\..*(?:\n .*)*", re.MULTILINE)  # with continued lines


def _docstring(path: Path) -> str:
    return ast.get_docstring(ast.parse(path.read_bytes())) or ""


def main() -> None:
    lines = ["Run these from the repository's root. Each takes --help."]
    for package in sorted(Path(__file__).parent.glob("*/__init__.py")):
        lines += ["", f"{package.parent.name}/: {_docstring(package)}"]
        for module in sorted(package.parent.glob("*.py")):
            docstring = _docstring(module)
            if commands := _COMMAND.findall(docstring):
                lines += ["", f"  {docstring.splitlines()[0]}"]
                lines += [textwrap.indent(command, "    ") for command in commands]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
