"""The model runner for a paged KV cache: builds a step's inputs and runs the forward pass.

The pass is recorded once over fixed buffers, and each step replays it: as a CUDA graph on a GPU,
and as a list of native calls on a CPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from octavo.engine.runner.block_transfer import PoolMemory
from octavo.engine.runner.input_buffers import fill
from octavo.engine.runner.span_inputs import SpanInputs
from octavo.engine.runner.step_inputs import StepInputs, write_next_ids
from octavo.engine.sample.sampler import Sampler
from octavo.engine.step import Chunk, Limits
from octavo.models.forward_context import Inputs, Passes
from octavo.models.kv_cache_spec import KVCacheSpec, in_hybrid_pool
from octavo.models.vision.family import SpanConfig
from octavo_kernels.ops import Ops, Rows

_FORWARD, _WRITE_DRAFT_CACHE, _DRAFT = range(len(Passes._fields))


class PagedModel(Protocol):
    """A model that keeps its keys and values in the engine's blocks."""

    ops: Ops[Any, Any]
    logits_width: int
    adapters: list[str | None]  # the name of the LoRA adapter in each slot
    cache_specs: list[KVCacheSpec]

    @property
    def spans(self) -> SpanConfig | None:
        """How it reads embedding spans, if it takes any."""

    @property
    def span_width(self) -> int:
        """The size of a span's vectors, or 0."""

    @property
    def mtp(self) -> object | None:
        """Its draft layer, if it has one."""

    def bind(
        self,
        inputs: Inputs,
        caches: dict[KVCacheSpec, Any],
        logits: Rows,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> Passes:
        """Records its passes on these buffers. Each then runs, given its number of tokens."""


class ModelRunner:
    """Owns a model's input buffers, KV cache and logits. A step is `forward`, and then `sample`.

    On a GPU, both only queue their work.
    """

    def __init__(
        self,
        model: PagedModel,
        caches: list[Any],
        limits: Limits,
        all_reduce: Callable[[Tensor], None] | None = None,
    ) -> None:
        ops, specs = model.ops, model.cache_specs
        self.ops, self.caches, self.limits = ops, caches, limits
        self.spans = SpanInputs(model.spans, model.span_width, limits.buffer_tokens)
        self.has_mtp = bool(model.mtp)
        bound = dict(zip(specs, caches, strict=True))
        self._pools = [  # the first pool, and a hybrid model's second
            PoolMemory(
                [bound[s] for s in specs if in_hybrid_pool(s, limits.window) == hybrid], ops.device
            )
            for hybrid in (False, True)
        ]
        self._inputs = StepInputs(ops, limits, specs, model.adapters, self.spans, self.has_mtp)
        logits = ops.rows(limits.max_sequences, model.logits_width, self._inputs.buffers["sampled"])
        self.logits = self._logits_to_sample(logits)
        self.sample = Sampler(ops, self.logits)
        self.sampled_ids = self.sample.sampled_ids
        self._passes = model.bind(
            self._inputs.for_model(self.sampled_ids), bound, logits, all_reduce
        )
        self._rows = 0  # of the last forward pass
        # For the draft layer, by request id: the row that position 0 would have had in that pass.
        self.row_offsets: dict[str, int] = {}

    def forward(self, chunks: list[Chunk]) -> None:
        """Runs the model on a step's chunks.

        `logits` gets a row for each token to sample, and after those the rows for prompt logprobs.
        """
        host, row_starts = self._inputs.write(chunks)
        if self.has_mtp:
            write_next_ids(host, chunks)
            starts = zip(chunks, row_starts, strict=False)
            self.row_offsets = {c.sequence.id: start - c.sequence.computed for c, start in starts}
        self._inputs.send()
        self._rows = row_starts[-1]
        self._launch(_FORWARD, self._rows, host["sampled"][0])

    def write_draft_cache(self) -> None:
        """Lets the draft layer, if there is one, cache the step's tokens. Call after `sample`."""
        if self.has_mtp:
            self._inputs.buffers["ids"].copy_(self._inputs.buffers["next_ids"])
            self._launch(_WRITE_DRAFT_CACHE, self._rows, 0)

    def draft(self, chunks: list[Chunk], hidden_rows: list[int]) -> None:
        """Runs the draft layer on chunks of one position, and on these rows of the last pass."""
        host, _ = self._inputs.write(chunks)
        fill(host["ids"], [chunk.sequence.tokens[chunk.sequence.computed + 1] for chunk in chunks])
        fill(host["hidden_rows"], hidden_rows)
        self._inputs.send()
        self.row_offsets = {}
        self._launch(_DRAFT, len(chunks), len(chunks))

    def read_blocks(
        self, blocks: Sequence[int], hybrid: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Queues a copy of blocks to the host, and returns a function that waits for it.

        That gives one tensor for each rank: [layers, blocks, bytes].
        """
        return self._pools[hybrid].read(blocks)

    def write_blocks(
        self, blocks: Sequence[int], shards: list[Tensor], hybrid: bool = False
    ) -> None:
        """Fills one pool's blocks with what `read_blocks` gave on another replica."""
        self._pools[hybrid].write(blocks, shards[0])

    def _logits_to_sample(self, own: Rows) -> Rows:
        """Returns the buffer to sample from. Under tensor parallelism, `own` is only a shard."""
        return own

    def _launch(self, index: int, rows: int, logit_rows: int) -> None:
        """Starts one of the model's `Passes`. The last argument is for tensor parallelism."""
        replay = self._passes[index]
        assert replay
        replay(rows)
