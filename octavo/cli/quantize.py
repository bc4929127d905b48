"""`octavo quantize`: converts a model to an FP8 or int4 checkpoint."""

import signal
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from octavo.cli.terminal import progress_bar
from octavo.models.loader.source import ModelSource


def quantize(
    name: Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new or an empty folder.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit.")] = None,
    quantization: Annotated[Literal["fp8", "int4"], Option(help="The weights' type.")] = "fp8",
) -> None:
    """Write a model as a compressed-tensors checkpoint, in FP8 or int4."""
    from octavo.models.quantization.export import export

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as on Ctrl-C
    with progress_bar(f"Reading {name}", "Quantising", "tensors") as progress:
        export(ModelSource(name, revision), out, quantization, progress)
    print(f"Wrote {out}")
