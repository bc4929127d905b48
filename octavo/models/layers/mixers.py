"""The block that mixes a sequence's tokens: attention, or Mamba-2.

`mix` leaves its result in a buffer for every token. `output` then runs on those that still matter.
"""

from typing import Any

from torch import Tensor

from octavo.models.config import LayerConfig, MambaConfig, ModelConfig
from octavo.models.layers.linear import Adapting
from octavo.models.layers.rope import Rope
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.sharding import Shard, Span, fused
from octavo_kernels.ops import Batch, Kind, Ops, Recurrence, Rows


class MixerBuffers:
    """Shared by all layers."""

    def __init__(
        self, config: ModelConfig, ops: Ops[Any, Any], capacity: int, count: Tensor
    ) -> None:
        self.qkv = ops.rows(capacity, config.qkv_width, count, Kind.NARROW)
        self.angles: dict[Rope, Rows] = {
            rope: ops.rows(capacity, 2 * len(rope.frequencies), count) for rope in config.ropes
        }
        if mamba := config.mamba:
            self.projected = ops.rows(capacity, mamba.projected, count, Kind.NARROW)
            self.convolved = ops.rows(capacity, mamba.channels, count, Kind.NARROW)
            self.scanned = ops.rows(capacity, mamba.inner, count)


class Attention:
    def __init__(
        self,
        config: ModelConfig,
        kind: LayerConfig,
        checkpoint: Checkpoint,
        layer: str,
        shard: Shard,
    ) -> None:
        name, hidden = f"{layer}.self_attn", Span.whole(config.hidden_size)
        queries, keys = (heads.times(config.head_dim) for heads in shard.heads(config))
        self._kind, self._eps, self._scales = kind, config.eps, config.scales
        self.width, self.cache_scales = queries.size, checkpoint.cache_scales(name)
        self.head_norms = None
        if config.family.head_norms:
            self.head_norms = (
                checkpoint.norm(f"{name}.q_norm", config.head_dim, config.family.gemma),
                checkpoint.norm(f"{name}.k_norm", config.head_dim, config.family.gemma),
            )
        names = ["qkv"] * 3 if config.family.fused_qkv else ["q", "k", "v"]
        parts = fused([f"{name}.{each}_proj" for each in names], [queries, keys, keys])
        self.qkv = checkpoint.linear(parts, hidden, config.qkv_bias)
        self.output = checkpoint.linear([(f"{name}.o_proj", hidden)], queries, config.output_bias)

    def mix(
        self,
        ops: Ops[Any, Any],
        out: Rows,
        x: Rows,
        adapting: Adapting | None,
        buffers: MixerBuffers,
        cache: Any,
        batch: Batch,
    ) -> None:
        rope, qkv, scales = self._kind.rope, buffers.qkv, self._scales
        self.qkv(ops, qkv, x, adapting)
        angles = buffers.angles[rope] if rope else None
        ops.rotary(qkv, angles, self.head_norms, self._eps, cache, batch)
        ops.attention(out, qkv, cache, batch, self._kind.window, scales.scores, scales.score_cap)


class Mamba:
    def __init__(
        self, config: ModelConfig, mamba: MambaConfig, checkpoint: Checkpoint, layer: str
    ) -> None:
        name, hidden = f"{layer}.mamba", Span.whole(config.hidden_size)
        inner, channels, heads = mamba.inner, mamba.channels, mamba.heads
        self.width, self._eps = inner, config.eps
        sizes = map(Span.whole, (inner, channels, heads))
        gates, inputs, steps = fused([f"{name}.in_proj"] * 3, list(sizes))
        bias = mamba.projection_bias
        self.input = checkpoint.linear([inputs, gates, steps], hidden, bias)
        self.output = checkpoint.linear([(f"{name}.out_proj", hidden)], Span.whole(inner), bias)
        self.norm = checkpoint.norm(f"{name}.norm", inner)
        read, vector = checkpoint.floats, checkpoint.vector
        filters = read(f"{name}.conv1d.weight", channels, 1, mamba.taps)[:, 0].T
        offsets = read(f"{name}.conv1d.bias", channels) if mamba.conv_bias else filters[0] * 0
        self.recurrence = Recurrence(
            heads,
            mamba.head_dim,
            mamba.state_size,
            mamba.taps,
            filters=vector(filters.flatten()),
            bias=vector(offsets),
            step_bias=vector(read(f"{name}.dt_bias", heads)),
            rates=vector(-read(f"{name}.A_log", heads).exp()),
            skips=vector(read(f"{name}.D", heads)),
            step_limits=mamba.step_limits,
        )

    def mix(
        self,
        ops: Ops[Any, Any],
        out: Rows,
        x: Rows,
        adapting: Adapting | None,
        buffers: MixerBuffers,
        states: Any,
        batch: Batch,
    ) -> None:
        projected, convolved = buffers.projected, buffers.convolved
        self.input(ops, projected, x, adapting)
        ops.convolve(convolved, projected, self.recurrence, states, batch)
        ops.scan(buffers.scanned, projected, convolved, self.recurrence, states, batch)
        ops.norm(out, buffers.scanned, None, self.norm, self._eps)
