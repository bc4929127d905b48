"""Buffers for the CPU kernels' tests, with NaN wherever a kernel must not read or write."""

import torch


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def filled(ops, values):
    """Rows that hold `values`, with NaN in a spare row after them."""
    rows = ops.rows(len(values) + 1, values.shape[1], ints(len(values)))
    rows.data[:, : rows.width] = torch.nan
    rows.live.copy_(values)
    return rows


def blank(ops, count, width):
    """Returns rows of NaN for a kernel to write into."""
    return filled(ops, torch.full((count, width), torch.nan))


def written(rows):
    """Returns the live values, after checking that the padding and the spare row are intact."""
    assert not rows.data[:, rows.width :].any() and rows.data[-1, : rows.width].isnan().all()
    return rows.live.clone()
