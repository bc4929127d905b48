"""What the formats with integer weights share: unpacking codes, and reading their groups."""

import math

from octavo.errors import StartupError
from octavo.models.quantization.weight_format import LowBitRows, Tensor


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` unsigned codes of each row, from its lowest bits on."""
    import torch

    packed = words.contiguous().view(torch.uint8)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (packed[..., None] >> shifts & (2**bits - 1)).flatten(-2)[..., :count]


def bits_of(words: Tensor, size: int, count: int, name: str) -> int:
    """Returns the width of `count` codes that fill `size` of these 32-bit words."""
    for bits in 4, 8, 2:
        if str(words.dtype) == "torch.int32" and size == math.ceil(count * bits / 32):
            return bits
    raise StartupError(
        f"the checkpoint's {name} is {list(words.shape)}, which does not hold {count} codes of "
        "2, 4 or 8 bits for each row"
    )


def grouped_rows(
    layer: str,
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    group_sizes: tuple[int, ...],
    group_index: Tensor | None = None,
) -> LowBitRows:
    """Makes the rows whose weights are (code - zero point) * scale, with both of those unsigned.

    `scales` and `zeros` are [rows, groups]. With no `zeros`, the middle code stands for 0. The
    group's size is the first of `group_sizes` that fits. `group_index` gives each input's group, if
    the groups are not runs of consecutive inputs ("activation order").
    """
    import torch

    (rows, inputs), middle = codes.shape, 2 ** (bits - 1)
    groups = scales.shape[-1] if scales.ndim else 0
    sizes = (*group_sizes, inputs // max(groups, 1))
    group = next((size for size in sizes if size > 0 and math.ceil(inputs / size) == groups), 0)
    if (
        not group
        or scales.shape != (rows, groups)
        or (zeros is not None and zeros.shape != scales.shape)
    ):
        raise StartupError(f"the scales or zero points of the checkpoint's {layer} do not fit it")
    order = None
    if group_index is not None:
        in_runs = torch.arange(inputs) // group
        if not torch.equal(group_index.long().sort().values, in_runs):
            raise StartupError(f"the g_idx of the checkpoint's {layer} does not fit its groups")
        if not torch.equal(group_index.long(), in_runs):
            codes = codes[:, (order := group_index.argsort(stable=True))]
    scales, offsets = scales.float(), None
    if zeros is not None and (zeros != middle).any():
        offsets = (middle - zeros.float()) * scales
    return LowBitRows((codes - middle).view(torch.int8), scales, bits, group, offsets, None, order)
