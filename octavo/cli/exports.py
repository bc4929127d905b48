"""`octavo exports`: a hidden command with which cluster/environment.sh reads a secrets file."""

import re
import shlex
from pathlib import Path

from dotenv.parser import parse_stream

from octavo.errors import StartupError


def exports(file: Path) -> None:
    """Print a shell `export` command for each NAME=VALUE line of a file.

    No `$` is expanded and no command is run. Values may be secret, so no error quotes one.
    """
    try:
        with file.open(encoding="utf-8-sig") as stream:
            entries = list(parse_stream(stream))
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} is not UTF-8; save it as UTF-8") from None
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
            raise StartupError(f"{file}, line {original.line + blank}, is not one NAME=VALUE")
        commands.append(f"export {name}={shlex.quote(value)}")
    print("\n".join(commands))
