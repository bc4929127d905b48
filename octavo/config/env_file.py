"""Turns a file of `NAME=VALUE` lines into shell `export` commands, with each value as data."""

import re
import shlex
from pathlib import Path

from dotenv.parser import parse_stream

from octavo.errors import StartupError


def shell_exports(path: Path) -> str:
    """Returns one `export` command for each variable in the file.

    No `$` is expanded and no command is run. Values may be secret, so no error quotes one.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            entries = list(parse_stream(file))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
    commands = []
    for name, value, original, failed in entries:
        if name is None and not failed:  # a comment
            continue
        # A shell would read `A=1 B=2` as two variables.
        is_two = re.match(r"[^=]*=\s*[^\s'\"#]+[\s;]+(export\s+)?\w+=", original.string)
        is_name = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name))
        if failed or is_two or value is None or not is_name:
            # The parser's line number is that of the blank lines before the entry.
            blank = original.string.removesuffix(original.string.lstrip()).count("\n")
            raise StartupError(f"{path}, line {original.line + blank}, is not one NAME=VALUE")
        commands.append(f"export {name}={shlex.quote(value)}")
    return "\n".join(commands)
