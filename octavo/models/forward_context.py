"""What layers run on: a step's inputs, the caches, the residual stream and scratch buffers.

A forward pass is not run by Python at each step. `Ops.record` calls it ahead of time and replays
its ops, as a CUDA graph or as a list of native calls. So buffers are sized once, for the largest
step, and the ops read the number of rows in use from a tensor.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from octavo.models.config import ModelConfig
from octavo.models.kv_cache_spec import KVCacheSpec
from octavo.models.layers.rope import Rope
from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import Batch, Gate, Ops, Precision, Replay, Routing, Rows

Layer = Callable[["ForwardContext"], None]  # adds its blocks' outputs to the residual stream
Block = Callable[["ForwardContext", Rows], Rows]  # attention or an MLP, on [tokens, hidden]
Projection = Callable[["ForwardContext", Rows, str], Rows]  # takes what `Linear` takes
AllReduce = Callable[[Tensor], None]  # sums a tensor over the tensor-parallel ranks, in place


class Passes(NamedTuple):
    """A model's recorded passes. The last two are those of a draft layer: see `mtp.py`."""

    forward: Replay
    write_draft_cache: Replay | None = None
    draft: Replay | None = None


@dataclass(frozen=True)
class Inputs:
    """One step's input, in buffers that the model runner fills. They are int32 unless noted."""

    rows: Tensor  # how many of `ids` are live
    ids: Tensor
    adapters: Tensor  # of each row: 0 for no LoRA adapter, else 1 + its index among the model's
    last_tokens: Tensor  # those that the last step sampled, which negative ids stand for
    batch: Batch
    sampled: Tensor  # how many of `sampled_rows` are live
    sampled_rows: Tensor  # the rows that need logits
    hidden_rows: Tensor  # for a draft layer: each row's source in the last pass's hidden states
    in_span: Tensor  # of each row: whether it reads `span_vectors`, and not its id's embedding
    span_vectors: Tensor  # float32, [rows * the width of a span's vectors]
    rope_positions: Tensor  # for multimodal RoPE, [3 * rows]: in time, in rows and in columns
    # For the layers whose block tables and slots are not those of `batch`.
    batches: Mapping[KVCacheSpec, Batch] = field(default_factory=dict)

    def batch_of(self, spec: KVCacheSpec) -> Batch:
        return self.batches.get(spec, self.batch)

    def insert_spans(self, hidden: int, embeddings: Tensor) -> None:
        """Overwrites the embeddings of the tokens that are in a span."""
        vectors, in_span = self._span_part(0, hidden, len(embeddings))
        target = embeddings[: len(vectors), :hidden]
        target.copy_(vectors.where(in_span, target))

    def add_spans(self, part: int, hidden: int, residual: Tensor) -> None:
        """Adds a later part of the spans' vectors to their tokens' rows, for DeepStack."""
        vectors, in_span = self._span_part(part, hidden, len(residual))
        residual[: len(vectors), :hidden] += vectors.where(in_span, 0)

    def _span_part(self, part: int, hidden: int, rows: int) -> tuple[Tensor, Tensor]:
        vectors = self.span_vectors.view(len(self.ids), -1, hidden)[:rows, part]
        return vectors, self.in_span[: len(vectors), None] != 0


@dataclass
class ForwardContext:
    """The state of one model's forward pass, which is handed to each layer in turn."""

    config: ModelConfig
    ops: Ops[Any, Any]
    inputs: Inputs
    caches: dict[KVCacheSpec, Any]  # in the layers' order
    operand: Precision  # the kind of buffer that a linear layer's input must be
    num_adapters: int
    reduce_over_ranks: AllReduce | None
    _buffers: dict[Hashable, Rows] = field(default_factory=dict)
    _routings: dict[Hashable, Routing] = field(default_factory=dict)

    def reset(self) -> None:
        """Begins a pass, with a row for each of the step's tokens."""
        self._capacity, self._count = len(self.inputs.ids), self.inputs.rows
        self._pending: Rows | None = None  # the last block's output, not yet added
        self._kept: dict[str, int] = {}
        self._routed: set[Hashable] = set()
        # Set for the last layer that mixes tokens. See `drop_unsampled`.
        self.may_drop_rows = False

    def buffer(
        self, name: Hashable, width: int, kind: Precision = Precision.HALF, repeat: int = 1
    ) -> Rows:
        """Returns a scratch buffer with `repeat` rows for each token. All layers share it."""
        key = name, width, kind, repeat, id(self._count)
        if key not in self._buffers:
            self._buffers[key] = self.ops.rows(self._capacity, width, self._count, kind, repeat)
        return self._buffers[key]

    def kept(self, name: str, width: int) -> Rows:
        """Returns a buffer that later layers read, and which `drop_unsampled` therefore keeps."""
        self._kept[name] = width
        return self.buffer(name, width)

    def zeros(self, width: int) -> Rows:
        """Returns rows of zeros, which must not be written."""
        return self.buffer("zeros", width, Precision.FULL)

    def as_operand(self, x: Rows) -> Rows:
        """Copies rows into the kind of buffer that a linear layer reads."""
        out = self.buffer("operand", x.width, self.operand)
        self.ops.copy(out.whole(), x.whole())
        return out

    def routing(self, name: str, experts: int, top_k: int) -> Routing:
        """Returns a scratch table of each token's experts. All layers share it."""
        key = name, experts, top_k, id(self._count)
        if key not in self._routings:
            self._routings[key] = self.ops.routing(self._capacity, experts, top_k)
        return self._routings[key]

    def routing_to_all(self, experts: int) -> Routing:
        """Routes each token to every expert, in order. It is computed once in a pass."""
        routing, key = self.routing("all", experts, experts), (experts, id(self._count))
        if key not in self._routed:
            self._routed.add(key)
            self.ops.moe_route(routing, self.zeros(experts), RouterParams())
        return routing

    @property
    def residual(self) -> Rows:
        """The residual stream, in float32. It lacks the output that `add` has deferred."""
        return self.buffer("residual", self.config.hidden_size, Precision.FULL)

    @property
    def adapter_one_hot(self) -> Rows:
        """Each row's LoRA adapter. The first column stands for none."""
        return self.buffer("adapter", 1 + self.num_adapters, Precision.FULL)

    @property
    def adapter_routing(self) -> Routing:
        """Routes each row to its LoRA adapter, as if that were its one expert."""
        return self.routing("adapter", 1 + self.num_adapters, 1)

    def angles(self, rope: Rope) -> Rows:
        """The cosines and sines of each token's position, which are computed once for each step."""
        return self.buffer(rope, 2 * len(rope.frequencies), Precision.FULL)

    def add(self, output: Rows) -> None:
        """Adds a block's output to the residual stream. The next `normed_residual` does the sum."""
        self._pending = output

    def add_now(self, output: Rows) -> None:
        """Adds a block's output to the residual stream, where no `normed_residual` comes next."""
        self.ops.add_and_gate(self.residual, self.residual, output, Gate.NONE)

    def normed_residual(self, weight: Tensor) -> Rows:
        """Returns the RMSNorm of the residual stream, fused with the sum that `add` deferred."""
        config, out = self.config, self.buffer("normed", self.config.hidden_size, self.operand)
        self.ops.rms_norm(
            out, self.residual, self._pending, weight, config.eps, config.scales.residual
        )
        self._pending = None
        return out

    def rms_norm(
        self, name: str, x: Rows, weight: Tensor, kind: Precision = Precision.HALF
    ) -> Rows:
        """Returns the RMSNorm of `x`, in the buffer of that name."""
        out = self.buffer(name, x.width, kind)
        self.ops.rms_norm(out, x, None, weight, self.config.eps)
        return out

    def all_reduce(self, partial_sums: Rows) -> Rows:
        """Sums a buffer over the tensor-parallel ranks, in place, and returns it."""
        if self.reduce_over_ranks:
            self.ops.edit(partial_sums, self.reduce_over_ranks)
        return partial_sums

    def drop_unsampled(self, x: Rows) -> Rows:
        """Keeps only the rows that need logits, if `may_drop_rows` is set. Else returns `x`.

        Every block that mixes tokens calls this on the input of its output projection. After the
        last of them, the other rows have no further effect. All buffers that are asked for from
        then on have a row for each sampled token.
        """
        if not self.may_drop_rows:
            return x
        ops, rows, self.may_drop_rows = self.ops, self.inputs.sampled_rows, False
        before = self._carried()
        self._capacity, self._count = len(rows), self.inputs.sampled
        kept = self.buffer("mixed", x.width, self.operand)
        for new, old in zip([kept, *self._carried()], [x, *before], strict=True):
            ops.gather(new, old, rows)
        if self.num_adapters:
            self.route_adapters()
        return kept

    def route_adapters(self) -> None:
        """Fills `adapter_routing` from `adapter_one_hot`."""
        self.ops.moe_route(self.adapter_routing, self.adapter_one_hot, RouterParams())

    def _carried(self) -> list[Rows]:
        """The buffers whose contents pass from one layer to the next."""
        adapters = [self.adapter_one_hot] if self.num_adapters else []
        return [self.residual, *adapters, *(self.buffer(*each) for each in self._kept.items())]
