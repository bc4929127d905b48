"""Cuts, joins and converts weight matrices of any type, between reading and packing them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.quantization.weight_format import LowBitRows
from octavo_kernels import low_bit, quantization
from octavo_kernels.ops import CODE_BITS, CODE_GROUPS, GROUP, SUPER_BLOCK, Coding, Matrix, ceil_div


def from_low_bit_rows(name: str, rows: LowBitRows, dtype: torch.dtype) -> Matrix:
    """Returns a format's rows as the narrowest of the kernels' types that holds them exactly.

    If their groups or their width fit none, they are dequantised to `dtype`.
    """
    codes, scales, bits, group, offsets, table, order, super_scales = rows
    if not all(each.isfinite().all() for each in (scales, offsets) if each is not None):
        raise StartupError(f"a scale of the checkpoint's {name} is NaN or infinite")
    inputs = codes.shape[1]
    if bits == 8 and group >= inputs and offsets is None:
        return Matrix(codes, scales[:, 0])
    if bits == 8:  # a format with no other width may hold narrower codes so
        lowest, highest = map(int, codes.aminmax())
        bits = max(-lowest - 1, highest, 0).bit_length() + 1
    matrix = Matrix(codes, scales, Coding(bits, group, table), offsets, order, super_scales)
    size = GROUP if group >= inputs else math.gcd(group, GROUP)
    if size < CODE_GROUPS[0] or inputs % CODE_GROUPS[0]:
        return Matrix(dequantized(matrix, dtype))
    return _recoded(matrix, Coding(min(each for each in CODE_BITS if each >= bits), size, table))


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.scales is None:
        return matrix.values
    if matrix.coding:
        return low_bit.dequantize(matrix).to(dtype)
    return quantization.dequantize(matrix.values, matrix.scales).to(dtype)


def take_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    values = matrix.values.view(torch.uint8)[rows].view(matrix.values.dtype)
    scales, offsets, supers = (
        None if each is None else each[rows]
        for each in (matrix.scales, matrix.offsets, matrix.super_scales)
    )
    return replace(matrix, values=values, scales=scales, offsets=offsets, super_scales=supers)


def take_inputs(name: str, matrix: Matrix, start: int, stop: int) -> Matrix:
    """Returns one rank's run of a matrix's inputs."""
    cuts = start, stop % matrix.values.shape[1]
    group = GROUP if matrix.scales is not None and matrix.scales.ndim == 2 else 1
    if matrix.order is not None:
        raise StartupError(
            f"the checkpoint's {name} is in activation order (g_idx), which cannot be split: take "
            "a tensor_parallel_size of 1"
        )
    if coding := matrix.coding:
        group = max(math.gcd(coding.group, *cuts), CODE_GROUPS[0])
        matrix = _recoded(matrix, coding._replace(group=group))
    if any(cut % group for cut in cuts):
        raise StartupError(
            f"the checkpoint's {name} has a scale for each {group} inputs, and this "
            "tensor_parallel_size would cut between two of them: take a smaller one"
        )
    kept = slice(start // group, ceil_div(stop, group))
    scales, offsets = (
        each[:, kept].contiguous() if each is not None and each.ndim == 2 else each
        for each in (matrix.scales, matrix.offsets)
    )
    supers = None
    if matrix.super_scales is not None and not any(cut % SUPER_BLOCK for cut in cuts):
        supers = matrix.super_scales[:, start // SUPER_BLOCK : stop // SUPER_BLOCK]
    values = matrix.values[:, start:stop].contiguous()
    return Matrix(values, scales, matrix.coding, offsets, super_scales=supers)


def join(read: list[list[Matrix]], dtype: torch.dtype) -> list[Matrix]:
    """Concatenates each set of parts into one matrix. Empties `read`.

    Every part keeps its own scales. The matrices must all have one type, so low-bit parts are
    widened to a common one. If there is none, all parts are dequantised to `dtype`.
    """
    every = [part for parts in read for part in parts]
    coding = _common_coding(every) if all(map(_same_order, read)) else None
    is_uniform = all(part.scales is not None and not part.coding for part in every)
    is_uniform &= len({part.values.dtype for part in every}) == 1
    groups = max(1 if part.scales is None else part.scales[0].numel() for part in every)
    has_offsets = any(part.offsets is not None for part in every)
    has_supers = all(part.super_scales is not None and part.coding == coding for part in every)
    del every
    fused = []
    while read:
        parts = read.pop(0)  # so that each expert's parts are freed once they are joined
        if coding:
            parts = [_recoded(part, coding) for part in parts]
            fused.append(_join_low_bit(parts, has_offsets, has_supers))
        elif is_uniform:
            columns = [p.scales.view(len(p.values), -1) for p in parts if p.scales is not None]
            scales = torch.cat([column.expand(-1, groups) for column in columns]).squeeze(1)
            fused.append(Matrix(_joined_values(parts), scales))
        else:
            fused.append(Matrix(torch.cat([dequantized(part, dtype) for part in parts])))
    return fused


def _joined_values(parts: Sequence[Matrix]) -> Tensor:
    pieces = [part.values.view(torch.uint8) for part in parts]
    codes = torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()
    return codes.view(parts[0].values.dtype)


def _join_low_bit(parts: Sequence[Matrix], has_offsets: bool, has_supers: bool) -> Matrix:
    scales = [part.scales for part in parts if part.scales is not None]
    offsets = None
    if has_offsets:
        pairs = zip(parts, scales, strict=True)
        offsets = torch.cat([own * 0 if p.offsets is None else p.offsets for p, own in pairs])
    supers = [part.super_scales for part in parts if part.super_scales is not None]
    joined = _joined_values(parts), torch.cat(scales), parts[0].coding, offsets, parts[0].order
    return Matrix(*joined, torch.cat(supers) if has_supers else None)


def _same_order(parts: Sequence[Matrix]) -> bool:
    orders = [None if part.order is None else part.order.tolist() for part in parts]
    return all(order == orders[0] for order in orders)


def _common_coding(parts: Sequence[Matrix]) -> Coding | None:
    """Returns a coding that holds every part, if some part is low-bit and there is one."""
    if not any(part.coding for part in parts) or any(p.values.dtype != torch.int8 for p in parts):
        return None
    codings = {part.coding or Coding(8, GROUP) for part in parts}
    group, tables = min(each.group for each in codings), {each.table for each in codings}
    if len(tables) == 1:
        return Coding(max(each.bits for each in codings), group, *tables)
    levels = {level for table in tables for level in table or ()}
    return Coding(8, group) if levels <= set(range(-128, 128)) else None


def _recoded(matrix: Matrix, coding: Coding) -> Matrix:
    """Returns the same weights in a coding with as many bits or more, and groups no larger."""
    values, inputs = matrix.values, matrix.values.shape[1]
    if coding == matrix.coding:
        return matrix
    own = matrix.coding or Coding(8, inputs)
    if own.table and not coding.table:
        values = torch.tensor(own.table, device=values.device).to(torch.int8)[values.int() + 8]

    def regrouped(scales: Tensor | None) -> Tensor | None:
        if scales is None or (own.group == coding.group and scales.ndim == 2):
            return scales
        starts = torch.arange(0, inputs, coding.group, device=scales.device)
        return scales.reshape(len(values), -1)[:, starts // own.group]

    return Matrix(values, regrouped(matrix.scales), coding, regrouped(matrix.offsets), matrix.order)
