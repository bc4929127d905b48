"""`octavo quantize`: converts a model to an FP8 checkpoint."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from octavo.cli.terminal import progress_bar
from octavo.models.loader.source import ModelSource


def quantize(
    name: Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new or an empty folder.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Write a model as a compressed-tensors FP8 checkpoint."""
    from octavo.models.quantization.export import export_fp8

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as on Ctrl-C
    with progress_bar(f"Reading {name}", "Quantising", "tensors") as progress:
        export_fp8(ModelSource(name, revision), out, progress)
    print(f"Wrote {out}")
