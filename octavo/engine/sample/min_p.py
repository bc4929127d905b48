"""The logits processor for `min_p`."""

import math

from octavo.engine.runner.input_buffers import upload
from octavo.engine.sampling_params import GREEDY_BELOW
from octavo.engine.sequence import SampleRow
from octavo_kernels.ops import Rows


def apply_min_p(logits: Rows, rows: list[SampleRow]) -> None:
    """Masks each token whose probability is below `min_p` times that of the likeliest token."""
    # That ratio of probabilities, as a difference of logits before the temperature divides them.
    margins = {
        index: row.sampling.temperature * math.log(row.sampling.min_p)
        for index, row in enumerate(rows)
        if row.sampling.min_p and row.sampling.temperature >= GREEDY_BELOW
    }
    if margins:
        data = logits.data[:, : logits.width]
        indices = upload(list(margins), data.device)
        chosen = data[indices]
        cutoffs = chosen.amax(1) + upload(list(margins.values()), data.device)
        data[indices] = chosen.masked_fill_(chosen < cutoffs[:, None], -math.inf)
