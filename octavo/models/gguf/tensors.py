"""The tensors of a GGUF file, under transformers' names and with their rows in its order."""

import collections
import mmap
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.gguf import blocks
from octavo.models.gguf.header import TensorInfo, read_header
from octavo.models.gguf.model import describe
from octavo.models.loader.matrices import dequantized, from_low_bit_rows
from octavo.models.loader.tensors import Progress
from octavo.models.quantization.weight_format import LowBitRows, StoredRows

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "k", "v", "qkv")},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(\w+)(\.weight|\.bias|)")
_EXPERTS = re.compile(r"ffn_(gate|up|down)_exps")


class _View(NamedTuple):
    """What transformers has as one tensor: some rows of a stored one, perhaps rearranged."""

    source: str
    rows: Tensor | range  # for a vector, its elements
    columns: Tensor | None = None  # they move in runs of whole groups
    restore: Callable[[Tensor], Tensor] | None = None  # undoes what the converter did to values


class GgufTensors:
    """The `Tensors` of a GGUF file. `read` dequantises, and `read_rows` does not."""

    def __init__(self, files: list[Path], progress: Progress | None = None) -> None:
        header = read_header(files)
        self._stored, self._progress = header.tensors, progress
        self._architecture, self._config = describe(header)
        kinds = collections.Counter(each.type.name for each in self._stored.values())
        self.dtype = torch.float16 if kinds["F16"] > kinds["BF16"] else torch.bfloat16
        self._views = dict(view for name in self._stored for view in self._views_of(name))
        self._unread = set(self._views)

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        stored = self.read_rows(name, None, slice(None))
        tensor: Tensor = stored[0]
        if isinstance(stored, LowBitRows):
            tensor = dequantized(from_low_bit_rows(name, stored, torch.float32), torch.float32)
        if len(self._stored[self._views[name].source].shape) == 1:
            tensor = tensor[:, 0]
        if restore := self._views[name].restore:
            tensor = restore(tensor.float())
        _check_shape(name, tuple(tensor.shape), shape)
        return tensor

    def read_rows(self, name: str, shape: tuple[int, int] | None, rows: slice) -> StoredRows:
        """Returns some rows of a matrix, as `WeightFormat.read` does."""
        if name not in self._views:
            raise StartupError(f"the GGUF file lacks the tensor for {name}")
        view = self._views[name]
        info, wanted = self._stored[view.source], view.rows[rows]
        inputs = info.shape[-1] if len(info.shape) > 1 else 1
        _check_shape(name, (len(view.rows), inputs), shape)
        self._unread.discard(name)
        if self._progress:
            self._progress(len(self._views) - len(self._unread), len(self._views))
        try:
            data = _mapped(info).view(info.weights // inputs, -1)
            data = data[wanted.start : wanted.stop] if isinstance(wanted, range) else data[wanted]
            if info.type.name in _FLOATS:
                values = data.view(_FLOATS[info.type.name])
                return values if view.columns is None else values[:, view.columns], None
            data = data.unflatten(1, (-1, info.type.block_bytes))
            return _with_columns(blocks.decode(info.type.name, data, inputs), view.columns)
        except (IndexError, RuntimeError):
            raise StartupError(f"the GGUF file's {view.source} does not fit its metadata") from None

    def close(self) -> list[str]:
        return sorted({self._views[name].source for name in self._unread})

    def _views_of(self, name: str) -> Iterator[tuple[str, _View]]:
        """Yields what a stored tensor holds. One with no known meaning keeps its own name."""
        shape, config = self._stored[name].shape, self._config
        whole = _View(name, range(shape[0] * (shape[1] if len(shape) == 3 else 1)))
        if self._architecture.norms_plus_one and name.endswith("norm.weight") and "ssm" not in name:
            whole = whole._replace(restore=lambda weight: weight - 1)
        if not (found := _LAYER_TENSOR.fullmatch(name)):
            if not name.startswith("rope_"):  # those are in the config
                stem, _, kind = name.rpartition(".")
                yield f"{_OUTER.get(stem, stem)}.{kind}", whole
            return
        index, stem, kind = int(found[1]), found[2], found[3]
        layer = f"model.layers.{index}"
        if index >= config["num_hidden_layers"] and "layer_types" in config:
            return  # a draft layer
        if f"blk.{index}.ssm_a" in self._stored and stem.startswith(
            ("ssm_", "attn_qkv", "attn_gate")
        ):
            for own, view in _delta_net_views(stem, whole, config):
                yield f"{layer}.linear_attn.{own}", view
        elif (experts := _EXPERTS.fullmatch(stem)) and len(shape) == 3:
            for expert in range(min(shape[0], config.get("num_experts", 1) + 1)):
                rows = range(expert * shape[1], (expert + 1) * shape[1])
                yield f"{layer}.mlp.experts.{expert}.{experts[1]}_proj{kind}", _View(name, rows)
        else:
            if stem in ("attn_q", "attn_k") and self._architecture.interleaved_rope:
                whole = whole._replace(rows=_split_pairs(name, shape[0], config["head_dim"]))
            names = _IN_LAYER | {"ffn_norm": self._architecture.mlp_norm}
            if f"blk.{index}.ffn_gate.weight" not in self._stored:
                names["ffn_up"] = "mlp.gate_up_proj"
            yield f"{layer}.{names.get(stem, stem)}{kind}", whole


def _split_pairs(name: str, rows: int, head_dim: int) -> Tensor:
    """Orders each head's rows as the first of every rotating pair, and then the second."""
    if head_dim % 2 or rows % head_dim:
        raise StartupError(f"the GGUF file's {name} does not hold whole heads")
    return torch.arange(rows).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()


def _delta_net_views(stem: str, whole: _View, config: dict[str, Any]) -> list[tuple[str, _View]]:
    """Returns the parts of one tensor of a gated delta net, by their names in that module.

    The file has one value head of every key head, and then the next. transformers has all value
    heads of a key head together. Some files fuse the projections that read the same input.
    """
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, keys = config["linear_value_head_dim"], 2 * key_heads * config["linear_key_head_dim"]
    if heads % key_heads or keys > 1 << 24:
        raise StartupError("the GGUF file's numbers of key heads and value heads do not fit")
    by_head = torch.arange(heads).view(-1, key_heads).T.flatten()
    values = (by_head[:, None] * size + torch.arange(size)).flatten()
    qkv = torch.cat([torch.arange(keys), keys + values])

    def rows(order: Tensor, restore: Callable[[Tensor], Tensor] | None = None) -> _View:
        return _View(whole.source, order, None, restore)

    views = {
        "attn_qkv": [("in_proj_qkv.weight", rows(qkv))],
        "attn_gate": [("in_proj_z.weight", rows(values))],
        "ssm_beta": [("in_proj_b.weight", rows(by_head))],
        "ssm_alpha": [("in_proj_a.weight", rows(by_head))],
        "ssm_a": [("A_log", rows(by_head, lambda decay: (-decay).log()))],
        "ssm_dt": [("dt_bias", rows(by_head))],
        "ssm_conv1d": [("conv1d.weight", rows(qkv, lambda taps: taps[:, None]))],
        "ssm_norm": [("norm.weight", whole)],
        "ssm_out": [("out_proj.weight", whole._replace(columns=values))],
    }
    views["attn_qkv_gate"] = [*views["attn_qkv"], ("in_proj_z.weight", rows(len(qkv) + values))]
    views["ssm_beta_alpha"] = [*views["ssm_beta"], ("in_proj_a.weight", rows(heads + by_head))]
    return views.get(stem, [(stem, whole)])


def _with_columns(rows: LowBitRows, columns: Tensor | None) -> LowBitRows:
    """Rearranges the inputs: by whole groups if they move so, and otherwise as the layer runs."""
    if columns is None:
        return rows
    groups = columns.view(-1, rows.group) // rows.group
    if not (groups == groups[:, :1]).all():
        return rows._replace(order=columns.argsort())
    offsets = None if rows.offsets is None else rows.offsets[:, groups[:, 0]]
    scales = rows.scales[:, groups[:, 0]]
    codes = rows.codes[:, columns]
    return rows._replace(codes=codes, scales=scales, offsets=offsets, super_scales=None)


def _mapped(info: TensorInfo) -> Tensor:
    """Maps one tensor's bytes. Their pages leave this process when the tensor is freed."""
    skipped = info.start % mmap.ALLOCATIONGRANULARITY
    with info.file.open("rb") as file:
        place = {"access": mmap.ACCESS_COPY, "offset": info.start - skipped}
        data = mmap.mmap(file.fileno(), skipped + info.size, **place)
    return torch.frombuffer(data, dtype=torch.uint8, offset=skipped)


def _check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...] | None) -> None:
    if wanted is not None and found != tuple(wanted):
        raise StartupError(
            f"the GGUF file's tensor for {name} is {list(found)}, but its metadata calls for "
            f"{list(wanted)}"
        )
