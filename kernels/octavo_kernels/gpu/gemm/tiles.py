"""Chooses the GEMM's tile: from a table of measurements if it has one, and else by a rule.

A tile changes the speed and never the result. `python -m benchmarks.gpu.report` writes the table.
"""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from octavo_kernels.gpu.launch import Bucket, GpuSpec
from octavo_kernels.ops import FP8, GROUP, Routing, Rows, ceil_div
from octavo_kernels.reference import Weight

# By card, then `GemmShape.key`: {"tile": a Tile's fields, "scaled_mm": whether that was faster}.
TUNED_TILES = Path(__file__).with_name("tuned_tiles.json")
MAX_SPLIT_TOKENS = 16  # split-K stores a float for each token, output and step
_MIN_SCALED_MM_TOKENS = 128
_SIZES = (64, 16), (64, 32), (64, 64), (128, 64), (128, 128)  # outputs and tokens


@dataclass(frozen=True)
class Tile:
    """The part of a GEMM that one program computes, and how."""

    outputs: int
    tokens: int
    paired: bool  # whether a program has two tiles of weights. With a gate it always has
    stages: int  # of the pipeline: how many steps' operands fit in shared memory
    splits: int = 1  # programs that share the steps (split-K)

    @property
    def warps(self) -> int:
        return self.outputs // 16

    @property
    def weight_rows(self) -> int:
        return self.outputs * (2 if self.paired else 1)


@dataclass(frozen=True)
class GemmShape:
    """A GEMM's padded sizes and number formats, at the most tokens of one bucket."""

    tokens: int
    outputs: int  # after any gate
    inputs: int
    gated: bool
    experts: int  # 0 for a plain linear layer
    top_k: int  # rows of the output for each token
    weight_bytes: int  # of one element; a low-bit one becomes two before it is multiplied
    operand_bytes: int
    block_scales: bool  # whether either operand's scales change from step to step
    low_bits: int = 0  # of a low-bit weight
    int8: bool = False  # whether the weights are

    @classmethod
    def of(
        cls, bucket: Bucket, out: Rows, x: Rows, weight: Weight, routing: Routing | None
    ) -> "GemmShape":
        _, parts, outputs, _ = weight.values.shape
        quantized = x.codes is not None and weight.values.dtype == FP8
        x_groups = x.scales.shape[1] if quantized and x.scales is not None else 1
        return cls(
            tokens=bucket.rows(out) // out.repeat,
            outputs=outputs,
            inputs=x.data.shape[1],
            gated=parts == 2,
            experts=routing.experts if routing else 0,
            top_k=out.repeat,
            weight_bytes=2 if weight.low_bit else weight.values.itemsize,
            operand_bytes=1 if quantized else 2,
            block_scales=weight.scales.shape[3] > 1 or x_groups > 1,
            low_bits=weight.low_bit.coding.bits if weight.low_bit else 0,
            int8=weight.values.dtype == torch.int8,
        )

    @property
    def key(self) -> str:
        """Names the shape in the table of measurements, such as "W8A8 4096x14336, 64 tokens"."""
        formats = f"W{8 * self.weight_bytes}A{8 * self.operand_bytes}"
        parts = [f"{formats} {self.outputs}x{self.inputs}"]
        if self.gated:
            parts.append("gated")
        if self.block_scales:
            parts.append("block scales")
        if self.low_bits:
            parts.append(f"{self.low_bits}-bit codes")
        if self.experts:
            parts.append(f"{self.top_k} of {self.experts} experts")
        return ", ".join([*parts, f"{self.tokens} tokens"])

    @property
    def steps(self) -> int:
        return self.inputs * self.weight_bytes // GROUP

    @property
    def active_experts(self) -> int:
        """The most experts that a step can use. A plain linear layer counts as one."""
        return max(1, min(self.experts, self.tokens * self.top_k))

    def token_tiles(self, tile: Tile) -> int:
        """Returns the most tiles that a step's tokens can take. No two experts share one."""
        active = self.active_experts
        return active + (self.tokens * self.top_k - active) // tile.tokens

    def output_tiles(self, tile: Tile) -> int:
        return self.outputs // (tile.outputs if self.gated else tile.weight_rows)

    def programs(self, tile: Tile) -> int:
        return self.token_tiles(tile) * self.output_tiles(tile) * tile.splits


def choose_tile(shape: GemmShape, gpu: GpuSpec) -> Tile:
    """Returns the tile that measured fastest on this card, or else the rule's."""
    if measured := _measured(shape, gpu):
        return Tile(**measured["tile"])
    return tile_by_rule(shape, gpu)


def prefers_scaled_mm(shape: GemmShape, gpu: GpuSpec) -> bool:
    """Whether torch's GEMM measured faster on this card, or else whether it is likely to be."""
    if measured := _measured(shape, gpu):
        return bool(measured["scaled_mm"])
    return shape.tokens >= _MIN_SCALED_MM_TOKENS


def tile_by_rule(shape: GemmShape, gpu: GpuSpec) -> Tile:
    """Of the tiles that fill the GPU, returns the one whose busiest multiprocessor loads least."""
    enough = gpu.multiprocessors * 10 // 11
    tiles = unsplit_tiles(shape, gpu)

    def bytes_loaded(tile: Tile) -> int:
        return ceil_div(shape.programs(tile), gpu.multiprocessors) * stage_bytes(shape, tile)

    if filling := [tile for tile in tiles if shape.programs(tile) >= enough]:
        return min(reversed(filling), key=bytes_loaded)
    # Split-K's stored products grow with the tokens, so more tokens need an emptier GPU to pay.
    programs = shape.programs(tiles[0])
    if shape.tokens > min(MAX_SPLIT_TOKENS, 4 * gpu.multiprocessors // programs):
        return tiles[0]
    return replace(tiles[0], splits=max(1, min(ceil_div(enough, programs), shape.steps // 2)))


def unsplit_tiles(shape: GemmShape, gpu: GpuSpec) -> list[Tile]:
    """Lists the tiles that suit the number of tokens and fit the card, from the smallest."""
    sizes = [(*size, shape.gated) for size in _SIZES]
    if not shape.gated and shape.outputs % 256 == 0:
        sizes.append((128, 128, True))
    # An expert's share of a step is rarely above twice the mean.
    tokens = min(shape.tokens, 2 * shape.tokens * shape.top_k // shape.active_experts)
    tiles = [Tile(*size, stages=0) for size in sizes if size[1] < 2 * max(tokens, 16)]
    return [
        replace(tile, stages=_stages(shape, tile, gpu))
        for tile in tiles
        if _fits_registers(shape, tile, gpu)
    ]


def _fits_registers(shape: GemmShape, tile: Tile, gpu: GpuSpec) -> bool:
    """Whether the tile compiles with no spills. tests/kernels/gpu/test_compile.py checks this."""
    if shape.low_bits:  # a step's weights are in registers, as float32
        return tile.tokens <= 64
    if tile.weight_rows * tile.tokens > 128 * 128:  # three of these take 192 registers
        plain = not shape.block_scales and shape.weight_bytes == shape.operand_bytes
        return gpu.generation == 9 and plain and (shape.gated or not shape.experts)
    # Before Hopper, the operands are in registers too, and widening the weights takes more.
    widens = shape.weight_bytes < shape.operand_bytes
    most_tokens = 32 if shape.int8 and shape.gated else 64
    return not (gpu.generation < 9 and widens and tile.tokens > most_tokens)


def stage_bytes(shape: GemmShape, tile: Tile) -> int:
    """Returns the size of one step's operands."""
    return GROUP * (tile.weight_rows + tile.tokens * shape.operand_bytes // shape.weight_bytes)


def _stages(shape: GemmShape, tile: Tile, gpu: GpuSpec) -> int:
    """Returns a pipeline depth at which a multiprocessor holds one large tile or two small ones."""
    share = 0.85 if tile.warps == 8 else 0.45
    stages = int(share * gpu.shared_bytes) // stage_bytes(shape, tile)
    if gpu.generation < 9:  # the step in use is in registers and needs no buffer
        stages += 1
    return max(2, min(stages, 8))


def _measured(shape: GemmShape, gpu: GpuSpec) -> Any:
    return _table().get(gpu.name, {}).get(shape.key)


@functools.cache
def _table() -> Any:
    return json.loads(TUNED_TILES.read_bytes())
