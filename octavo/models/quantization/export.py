"""`octavo quantize`: writes a model as a compressed-tensors checkpoint, a shard at a time."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

import octavo_kernels
from octavo import machine
from octavo.errors import StartupError, as_startup_error
from octavo.models.config import read_config
from octavo.models.loader.quantizer import quantize_weight
from octavo.models.loader.source import INDEX, SINGLE, SMALL_FILES, ModelSource, read_json
from octavo.models.loader.tensors import FLOAT_TYPES, Progress, TensorFiles
from octavo.models.quantization import int4
from octavo.models.quantization.modelopt import MODELOPT_FILE
from octavo_kernels.ops import FP8, Coding

_SHARD_BYTES = 2 << 30
# The linear layers that are not quantised: the output layer, MoE routers, and the rates of a gated
# delta net.
_IGNORED = "lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"
_NOT_LINEAR = "embed_tokens", "embed_tokens_per_layer", "embeddings", "conv1d", "conv"
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def export(
    source: ModelSource, out: Path, quantization: str = "fp8", progress: Progress | None = None
) -> None:
    """Writes the checkpoint, in "fp8" or "int4", into `out`, which must be new or empty.

    config.json is the last file to appear, and a failure leaves nothing behind.
    """
    folder = source.folder()
    config = read_config(folder)
    if config.stored:
        raise StartupError(f"model {source.model!r} is quantised already ({config.stored.name})")
    if source.is_gguf:
        raise StartupError(f"model {source.model!r} is a GGUF file: name its original checkpoint")
    if config.multimodal:
        raise StartupError(f"model {source.model!r} has a vision tower, which is not supported")
    reporting_failure = as_startup_error(f"cannot write {out}", OSError, SafetensorError)
    with reporting_failure, _staging_folder(out) as staging:
        tensors = TensorFiles(source.weight_files(progress=True), progress)
        for pattern in [*SMALL_FILES, "LICENSE*"]:
            for path in folder.glob(pattern):
                if path.is_file() and path.name not in (INDEX, MODELOPT_FILE):
                    shutil.copyfile(path, staging / path.name)
        stored_bits: dict[str, int] = {}
        layers = len(config.layers) if quantization == "int4" else None
        _write_shards(staging, _quantize_layers(tensors, layers, stored_bits))
        _write_config(staging / "config.json", tensors.names, stored_bits)


@contextlib.contextmanager
def _staging_folder(out: Path) -> Iterator[Path]:
    """Yields a folder to write into, and on success moves its files into `out`, config.json last.

    The folder is inside `out`, because `out` may be a mount point or the working directory, which a
    rename cannot replace.
    """
    new = not out.exists()
    if not new and (not out.is_dir() or any(out.iterdir())):
        raise StartupError(f"{out} exists already; name a new or an empty folder")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as staging:
            yield Path(staging)
            files = Path(staging).iterdir()
            for path in sorted(files, key=lambda path: path.name == "config.json"):
                path.rename(out / path.name)
    finally:
        if new and not any(out.iterdir()):
            out.rmdir()


def _quantize_layers(
    tensors: TensorFiles, int4_layers: int | None, stored_bits: dict[str, int]
) -> Iterator[dict[str, Tensor]]:
    """Yields what to store for each tensor: itself, or its codes and their scales.

    They are FP8, or integers if `int4_layers` gives the model's number of layers. The width of
    each layer's integers is noted in `stored_bits`.
    """
    ops = octavo_kernels.create("cpu", machine.usable_cores())
    for name in tensors.names:
        tensor, layer = tensors.read(name), name.removesuffix(".weight")
        if tensor.ndim < 2 or layer.rpartition(".")[2] in _IGNORED + _NOT_LINEAR:
            yield {name: tensor.clone()}
            continue
        if tensor.ndim > 2:
            raise StartupError(
                f"the checkpoint's {name} stacks its experts, which is not supported"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise StartupError(f"the checkpoint's {name} is {tensor.dtype}, not a wide float")
        if not int4_layers:
            matrix = quantize_weight(ops, name, tensor, FP8)
            assert matrix.scales is not None
            yield {name: matrix.values, f"{layer}.weight_scale": matrix.scales[:, None]}
            continue
        if tensor.shape[1] % int4.GROUP:
            raise StartupError(f"int4 needs a multiple of {int4.GROUP} inputs, which {name} lacks")
        coding = Coding(int4.bits_of_layer(layer, int4_layers), int4.GROUP)
        matrix = quantize_weight(ops, name, tensor, coding)
        assert matrix.scales is not None
        # Other servers' kernels have only these two widths. Our loader narrows the codes again.
        bits = stored_bits[layer] = 4 if coding.bits == 4 else 8
        codes = matrix.values.view(torch.uint8) + 2 ** (bits - 1)
        packed = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
        yield {
            f"{layer}.weight_packed": packed.view(torch.int32),
            f"{layer}.weight_scale": matrix.scales.to(tensor.dtype),
            f"{layer}.weight_shape": torch.tensor(tensor.shape),
        }


def _write_shards(folder: Path, layers: Iterator[dict[str, Tensor]]) -> None:
    """Writes safetensors files of about `_SHARD_BYTES`, and an index if there are several."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:  # a shard gets its final name once their number is known
        save_file(pending, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for layer in layers:
        added = sum(tensor.nbytes for tensor in layer.values())
        if pending and size + added > _SHARD_BYTES:
            flush()
            size = 0
        pending |= layer
        size, total = size + added, total + added
    flush()
    sharded = len(shards) > 1
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if sharded else SINGLE
        # safetensors makes its files private, and a server may run as another user.
        shutil.copymode(folder / "config.json", (folder / str(index)).rename(folder / file))
        weight_map |= dict.fromkeys(names, file)
    if sharded:
        index_file = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index_file, indent=2))


def _write_config(path: Path, names: list[str], stored_bits: dict[str, int]) -> None:
    """Adds the `quantization_config` to config.json. `names` are the original tensors' names."""
    layers = [name.removesuffix(".weight") for name in names]
    scheme = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }
    quant_config: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": sorted({"lm_head", *(n for n in layers if n.rpartition(".")[2] in _IGNORED)}),
    }
    if stored_bits:
        integers = {"type": "int", "symmetric": True, "strategy": "group", "group_size": int4.GROUP}
        quant_config["format"] = "pack-quantized"
        quant_config["config_groups"] = {
            f"group_{index}": {
                "targets": [layer for layer, own in stored_bits.items() if own == bits],
                "weights": integers | {"num_bits": bits},
                "format": "pack-quantized",
            }
            for index, bits in enumerate(sorted(set(stored_bits.values())))
        }
    path.write_text(json.dumps(read_json(path) | {"quantization_config": quant_config}, indent=2))
