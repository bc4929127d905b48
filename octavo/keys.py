"""The API keys. They are read where they are checked, since Ray logs whatever it passes on."""

import os
from collections.abc import Mapping
from pathlib import Path

from octavo.errors import StartupError, one_line

VARIABLE = "OCTAVO_API_KEY"


def read_keys(file: str | None, environ: Mapping[str, str] = os.environ) -> list[str]:
    if file is None:
        keys, origin = environ.get(VARIABLE, "").split("\n"), "the API key"
    else:
        try:
            keys = Path(file).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read api_key_file: {one_line(error)}") from None
        origin = f"a key in {file}"
    keys = [key.strip() for key in keys if key.strip()]
    if file is not None and not keys:
        raise StartupError(f"api_key_file {file} holds no key")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise StartupError(f"{origin} has a character that an HTTP header cannot carry")
    return keys
