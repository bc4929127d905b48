"""Writes a step's inputs for embedding spans: their vectors, positions and attention mask."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.engine.runner.input_buffers import TypeCode
from octavo.engine.step import Chunk
from octavo.engine.types import EmbeddingSpan
from octavo.errors import RequestError
from octavo.models.kv_cache_spec import AttentionSpec
from octavo.models.vision.family import SpanConfig
from octavo_kernels.ops import round_up

_BYTES = {"float32": 4, "bfloat16": 2}


class SpanInputs:
    """The part of a model's input buffers that describes spans. With no `config`, it takes none."""

    def __init__(self, config: SpanConfig | None, width: int, rows: int) -> None:
        self._config, self.width, self._rows = config or SpanConfig(), width, rows

    def buffers(self) -> dict[str, tuple[TypeCode, int]]:
        """Returns the small buffers' types and sizes. A buffer that is not needed is tiny."""
        config, rows = self._config, self._rows
        return {
            "in_span": ("i", rows if self.width else 1),
            "ends": ("i", rows if config.bidirectional != "none" else 1),
            # Each axis starts at a multiple of 16 bytes, as Triton's pointers should.
            "rope_positions": ("i", 3 * round_up(rows, 4) if config.mrope_sections else 1),
        }

    def is_bidirectional(self, spec: AttentionSpec) -> bool:
        """Whether such a layer lets a span's tokens see all of the span."""
        kind = self._config.bidirectional
        return kind == "all" or (kind == "window" and spec.window > 0)

    def check(self, spans: tuple[EmbeddingSpan, ...], prompt_length: int, scored: bool) -> None:
        """Raises a `RequestError` if the model cannot read a prompt's spans."""
        if spans and not self.width:
            raise RequestError("this engine takes no embedding spans", "prompt")
        longest, end = self._config.max_bidirectional, 0
        if spans and scored and longest:  # such a span cannot be cut to fit the rows of logits
            raise RequestError("this model gives no prompt logprobs for an image", "prompt")
        for span in spans:
            fits = end <= span.start < span.end <= prompt_length
            fits &= len(span.vectors) == span.length * self.width * _BYTES[span.dtype]
            fits &= span.length <= (longest or span.length)
            if self._config.mrope_sections:
                fits &= span.columns > 0 and not span.length % span.columns
            if not fits:
                raise RequestError("an embedding span does not fit the prompt or model", "prompt")
            end = span.end

    def write(self, host: dict[str, Any], chunks: list[Chunk], row_starts: list[int]) -> int:
        """Fills the buffers, once the ids and positions are there. Returns the vectors' rows."""
        config, count, used = self._config, row_starts[-1], 0
        positions, ends = np.asarray(host["positions"])[:count], np.asarray(host["ends"])
        in_span, axes = np.asarray(host["in_span"]), np.asarray(host["rope_positions"])
        in_span[:] = False
        if config.max_bidirectional:
            ends[:count] = positions + 1
        if config.mrope_sections:
            axes = axes.reshape(3, -1)
            axes[:, :count] = positions
        for (sequence, *_), (start, stop) in zip(
            chunks, itertools.pairwise(row_starts), strict=True
        ):
            if sequence.spans and config.mrope_sections:
                _place_in_grids(axes[:, start:stop], sequence.spans, sequence.computed)
            for span in sequence.spans:
                first = max(span.start, sequence.computed)
                last = min(span.end, sequence.computed + stop - start)
                if first < last:
                    used = start + last - sequence.computed
                    rows = slice(used - (last - first), used)
                    vectors = np.asarray(host["span_vectors"]).reshape(-1, self.width)
                    vectors[rows] = self._vectors_of(span, first - span.start, last - span.start)
                    in_span[rows], np.asarray(host["ids"])[rows] = True, config.token_id
                    if config.max_bidirectional:
                        ends[rows] = last  # the span's end: the scheduler never cuts before it
        return used

    def _vectors_of(self, span: EmbeddingSpan, first: int, last: int) -> NDArray[np.float32]:
        if span.dtype == "float32":
            return np.frombuffer(span.vectors, np.float32).reshape(-1, self.width)[first:last]
        halves = np.frombuffer(span.vectors, np.uint16).reshape(-1, self.width)[first:last]
        return (halves.astype(np.uint32) << 16).view(np.float32)  # bfloat16 is a float's top half


def _place_in_grids(axes: NDArray[np.int32], spans: tuple[EmbeddingSpan, ...], first: int) -> None:
    """Turns a chunk's positions, [3, tokens] from `first` on, into those of multimodal RoPE.

    An image's tokens share one position in time, to which the other two add their row and their
    column. The text after it goes on from the image's longer side.
    """
    saved = 0  # by how much the earlier images have moved the positions down
    for span in spans:
        begin, end = max(span.start - first, 0), max(span.end - first, 0)
        if len(inside := axes[0, begin:end]):
            index = np.arange(len(inside)) + (first + begin - span.start)
            axes[:, begin:end] = span.start - saved
            axes[1:, begin:end] += np.divmod(index, span.columns)
        shorter = span.length - max(span.columns, span.length // span.columns)
        axes[:, end:] -= shorter
        saved += shorter
