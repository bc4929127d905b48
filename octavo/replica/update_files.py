"""Reads the files of new weights or of a new adapter, and only from the folders that are listed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from octavo import fingerprint
from octavo.errors import ForbiddenError, RequestError, StartupError, one_line
from octavo.models.loader.source import ModelSource
from octavo.models.lora.config import adapter_hash, adapter_weights
from octavo.node_cache import identity_of

T = TypeVar("T")


def read_update(
    source: ModelSource,
    adapter: str | None,
    folders: tuple[str, ...] | None,
    stage: Callable[[], T],
) -> tuple[str, T]:
    """Returns the hash of a checkpoint or of the `adapter` of that name, and what `stage` gives.

    With `folders`, every file must lie within one of them once links are followed. Any failure
    raises a `RequestError`.
    """
    with refusing_update():
        weights, before = _inspect(source, adapter, folders)
        content = (
            fingerprint.of_files(weights) if adapter is None else adapter_hash(adapter, source)
        )
        staged = stage()
        if _inspect(source, adapter, folders) != (weights, before):
            raise StartupError(f"{source.model} changed while it was being read")
    return content, staged


@contextlib.contextmanager
def refusing_update() -> Iterator[None]:
    """Turns any failure to stage into a `RequestError`, since the old weights go on serving."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # such as a lack of memory, or what a damaged file makes torch raise
        raise RequestError(one_line(error), code="invalid_update") from None


def _inspect(
    source: ModelSource, adapter: str | None, folders: tuple[str, ...] | None
) -> tuple[list[Path], object]:
    """Checks where the files lie. Returns the weights' files, and a key that changes with them."""
    if folders is not None:
        _require_within(folders, folder := Path(source.model))
        if not folder.is_dir():
            raise StartupError(f"{folder} is not a folder on a generator's node")
        _require_within(folders, *folder.glob("*.json"))
    files = source.weight_files() if adapter is None else [adapter_weights(adapter, source)]
    if folders is not None:
        _require_within(folders, *files)
    return files, identity_of(files)


def _require_within(folders: tuple[str, ...], *paths: Path) -> None:
    roots = list(map(os.path.realpath, folders))
    for path in paths:
        if not any(map(Path(os.path.realpath(path)).is_relative_to, roots)):
            message = f"{path} leads outside the folders that update_folders lists."
            raise ForbiddenError(message, code="folder_not_allowed")
