"""Checks before the server starts that it can append to the request log and the recording."""

import json
import os
from pathlib import Path

from octavo.errors import StartupError
from octavo.web.recording import FORMAT, VERSION

HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode()


def prepare(name: str, setting: str) -> Path:
    """Makes the file and its folder if they are missing. `setting` names it in an error."""
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666))
    except OSError as error:
        raise StartupError(f"{setting}: cannot write {path}: {error.strerror}") from error
    return path


def prepare_recording(name: str) -> Path:
    """Prepares the file as `prepare` does, and refuses one that holds anything but a recording.

    A file with only the start of a header is accepted, since a crash may have cut it off.
    """
    if not (path := prepare(name, "record")).is_file():
        raise StartupError(f"record: {path} is not a regular file")
    with path.open("rb") as file:
        first = file.readline(len(HEADER)).removesuffix(b"\n")
    if not HEADER.startswith(first) or (not first and path.stat().st_size):
        raise StartupError(f"record: {path} exists and is not a recording of version {VERSION}")
    return path
