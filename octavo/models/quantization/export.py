"""Writes a model as a compressed-tensors FP8 checkpoint, a shard at a time."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

import octavo_kernels
from octavo import machine
from octavo.errors import StartupError, one_line
from octavo.models.config import read_config
from octavo.models.loader.source import INDEX, SINGLE, SMALL_FILES, ModelSource, read_json
from octavo.models.loader.tensors import Progress, Tensors, open_tensors
from octavo.models.quantization.formats import MODELOPT_FILE
from octavo_kernels.ops import FP8

_SHARD_BYTES = 2 << 30
_KEPT = "lm_head", "gate", "shared_expert_gate"  # the output layer and the routers
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def export_fp8(
    source: ModelSource,
    out: Path,
    progress: Progress | None = None,
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """config.json comes last, and a failure leaves nothing behind."""
    folder = source.folder()
    config = read_config(folder)
    if config.stored:
        raise StartupError(f"model {source.model!r} is quantised already ({config.stored.name})")
    if config.multimodal:
        raise StartupError(f"model {source.model!r} has a vision tower, which is not supported")
    try:
        with _drafting(out) as draft:
            tensors = open_tensors(source.weight_files(progress=True), progress)
            for pattern in [*SMALL_FILES, "LICENSE*"]:
                for path in folder.glob(pattern):
                    if path.is_file() and path.name not in (INDEX, MODELOPT_FILE):
                        shutil.copyfile(path, draft / path.name)
            names = tensors.close()
            _write_shards(draft, _quantized(tensors, names), shard_bytes)
            _write_config(draft / "config.json", names)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write {out}: {one_line(error)}") from error


@contextlib.contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A folder inside `out`, which may be a mount point or the working directory."""
    new = not out.exists()
    if not new and (not out.is_dir() or any(out.iterdir())):
        raise StartupError(f"{out} exists already; name a new or an empty folder")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as draft:
            yield Path(draft)
            for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(out / path.name)
    finally:
        if new and not any(out.iterdir()):
            out.rmdir()


def _quantized(tensors: Tensors, names: list[str]) -> Iterator[dict[str, Tensor]]:
    ops = octavo_kernels.create("cpu", machine.usable_cores())
    for name in names:
        tensor, layer = tensors.read(name), name.removesuffix(".weight")
        if tensor.ndim < 2 or layer.rpartition(".")[2] in (*_KEPT, "embed_tokens", "conv1d"):
            yield {name: tensor.clone()}
            continue
        if tensor.ndim > 2:
            raise StartupError(
                f"the checkpoint's {name} stacks its experts, which is not supported"
            )
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"the checkpoint's {name} is {tensor.dtype}, not a wide float")
        matrix = ops.quantize(tensor, FP8)
        if matrix.scales is None or matrix.scales.isnan().any():
            raise StartupError(f"the checkpoint's {name} holds NaN or infinity")
        yield {name: matrix.values, f"{layer}.weight_scale": matrix.scales[:, None]}


def _write_shards(folder: Path, layers: Iterator[dict[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for layer in layers:
        added = sum(tensor.nbytes for tensor in layer.values())
        if held and size + added > shard_bytes:
            flush()
            size = 0
        held |= layer
        size, total = size + added, total + added
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
        # safetensors makes its files private, and a server may run as another user.
        shutil.copymode(folder / "config.json", (folder / str(index)).rename(folder / file))
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        listing = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(listing, indent=2))


def _write_config(path: Path, names: list[str]) -> None:
    layers = [name.removesuffix(".weight") for name in names]
    scheme = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }
    described = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": sorted({"lm_head", *(n for n in layers if n.rpartition(".")[2] in _KEPT)}),
    }
    path.write_text(json.dumps(read_json(path) | {"quantization_config": described}, indent=2))
