"""Edits rows of logits in place before the draw: penalties, biases, masks and min_p.

Every edit is elementwise, so a row's result does not depend on the batch.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.engine.runner.input_buffers import upload
from octavo.engine.sample.penalties import Penalties
from octavo.engine.sampling_params import GREEDY_BELOW
from octavo.engine.sequence import Drawing
from octavo_kernels.ops import Rows, ceil_div

Mask = NDArray[np.uint8]  # a bit for each token, lowest first, set where it may come


class Shaper:
    """Row i of the logits belongs to sequence i."""

    def __init__(self, logits: Rows) -> None:
        self._logits, self._device = logits, logits.data.device
        self._by_row = self._device.type == "cpu"
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._spread = np.where(bits, 0, -np.inf).astype(np.float32)  # a mask's byte as 8 addends
        self._spread_on_device = upload(self._spread, self._device)

    def apply(self, sequences: Sequence[Drawing]) -> None:
        if penalties := {row: s.penalties for row, s in enumerate(sequences) if s.penalties}:
            self._penalise(penalties)
        masks = {
            row: self._mask(s)
            for row, s in enumerate(sequences)
            if s.matcher
            or s.generated < s.sampling.min_tokens
            or s.sampling.suppress_tokens
            or (s.sampling.begin_suppress_tokens and not s.generated)
        }
        if masks:
            self._rule_out(masks)

    def apply_min_p(self, sequences: Sequence[Drawing]) -> None:
        margins = {
            row: s.sampling.temperature * math.log(s.sampling.min_p)
            for row, s in enumerate(sequences)
            if s.sampling.min_p and s.sampling.temperature >= GREEDY_BELOW
        }
        if margins:
            rows, live = upload(list(margins), self._device), self._live()
            logits = live[rows]
            least = logits.amax(1) + upload(list(margins.values()), self._device)
            live[rows] = logits.masked_fill_(logits < least[:, None], -math.inf)

    def _penalise(self, rows: dict[int, Penalties]) -> None:
        data = self._logits.data
        places, factors, offsets = (
            upload(np.concatenate(parts), self._device)
            for parts in (
                [np.asarray(each.ids) + row * data.stride(0) for row, each in rows.items()],
                [each.factors for each in rows.values()],
                [each.offsets for each in rows.values()],
            )
        )
        logits = data.view(-1)[places]
        data.view(-1)[places] = (
            torch.where(logits > 0, logits / factors, logits * factors) + offsets
        )

    def _mask(self, sequence: Drawing) -> Mask:
        """The end of a thought and the bans apply as far as the grammar leaves a choice."""
        mask, matcher, sampling = self._allowed(sequence), sequence.matcher, sequence.sampling
        if matcher and (closing := matcher.closing()):
            only = mask & self._mask_of(closing[:1])
            if only.any():
                return only
        banned = [*sampling.suppress_tokens, *(matcher.banned() if matcher else ())]
        if not sequence.generated:
            banned += sampling.begin_suppress_tokens
        if banned and (rest := mask & ~self._mask_of(banned)).any():
            return rest
        return mask

    def _mask_of(self, tokens: Iterable[int]) -> Mask:
        width = self._logits.width
        bits = np.zeros(width, np.bool_)
        bits[[token for token in tokens if token < width]] = True
        return np.packbits(bits, bitorder="little")

    def _allowed(self, sequence: Drawing) -> Mask:
        """By the grammar and `min_tokens`."""
        size = ceil_div(self._logits.width, 8)
        mask, may_end = bytearray(b"\xff" * size), True
        if sequence.matcher and (grammar := sequence.matcher.grammar):
            mask, may_end = bytearray(grammar.allowed()[:size]), grammar.complete
        stops = sequence.sampling.stop_token_ids
        for token in stops:
            mask[token >> 3] &= ~(1 << (token & 7))
        # A grammar that has nothing more to say wins over min_tokens.
        if (may_end and sequence.generated >= sequence.sampling.min_tokens) or (
            mask.count(0) == size
        ):
            for token in stops:
                mask[token >> 3] |= 1 << (token & 7)
        return np.frombuffer(mask, np.uint8)

    def _rule_out(self, masks: dict[int, Mask]) -> None:
        live, width = self._live(), self._logits.width
        if self._by_row:  # a row at a time stays in the cache
            rows = live.numpy()
            for row, mask in masks.items():
                rows[row] += self._spread.take(mask, axis=0).ravel()[:width]
            return
        stacked = upload(np.stack(list(masks.values())), self._device).long()
        addends = self._spread_on_device[stacked].flatten(1)[:, :width]
        live[upload(list(masks), self._device)] += addends

    def _live(self) -> torch.Tensor:
        return self._logits.data[:, : self._logits.width]
