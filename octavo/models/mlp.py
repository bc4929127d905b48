"""The block after attention: one gated MLP, or a mixture of them."""

from typing import Any

from torch import Tensor

from octavo.models.checkpoint import Checkpoint
from octavo.models.config import ExpertsConfig, ModelConfig
from octavo.models.shards import Shard, Span
from octavo_kernels.ops import Kind, Ops, Rows


class MlpBuffers:
    """Shared by all layers."""

    def __init__(
        self, config: ModelConfig, ops: Ops[Any, Any], operand: Kind, capacity: int, count: Tensor
    ) -> None:
        if not all(layer.sparse for layer in config.layers):
            self.inner = ops.rows(capacity, config.intermediate_size, count, operand)
        if not (experts := config.experts):
            return
        self.routing = ops.routing(capacity, experts.count, experts.choices)
        self.logits = ops.rows(capacity, experts.count + bool(experts.shared_size), count)
        self.routed_inner = ops.rows(capacity, experts.size, count, operand, experts.choices)
        self.routed = ops.rows(capacity, config.hidden_size, count, Kind.NARROW, experts.choices)
        if experts.shared_size:
            self.shared_inner = ops.rows(capacity, experts.shared_size, count, operand)
            self.shared = ops.rows(capacity, config.hidden_size, count, Kind.NARROW)


class Mlp:
    def __init__(
        self, checkpoint: Checkpoint, name: str, hidden: Span, inner: Span, bias: bool = False
    ) -> None:
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = checkpoint.linear(parts, hidden, bias, gated=True)
        self.down = checkpoint.linear({f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, ops: Ops[Any, Any], out: Rows, x: Rows, buffers: MlpBuffers) -> None:
        self.through(ops, out, x, buffers.inner)

    def through(self, ops: Ops[Any, Any], out: Rows, x: Rows, inner: Rows) -> None:
        ops.linear(inner, x, self.gate_up)
        ops.linear(out, inner, self.down)


class Mixture:
    def __init__(
        self, checkpoint: Checkpoint, layer: str, hidden: Span, config: ExpertsConfig, shard: Shard
    ) -> None:
        name, gate, up, down = f"{layer}.mlp", "gate_proj", "up_proj", "down_proj"
        router, self.shared = {f"{name}.gate": Span.whole(config.count)}, None
        if config.shared_size:
            router[f"{name}.shared_expert_gate"] = Span.whole(1)
            inner = shard.inner(config.shared_size)
            self.shared = Mlp(checkpoint, f"{name}.shared_expert", hidden, inner)
        self.router, self.normalize = checkpoint.router(router, hidden), config.normalize
        experts = [f"{name}.experts.{index}" for index in range(config.count)]
        inner = shard.inner(config.size)
        parts = [{f"{each}.{gate}": inner, f"{each}.{up}": inner} for each in experts]
        self.gate_up = checkpoint.experts(parts, hidden, gated=True)
        self.down = checkpoint.experts([{f"{e}.{down}": hidden} for e in experts], inner)

    def __call__(self, ops: Ops[Any, Any], out: Rows, x: Rows, buffers: MlpBuffers) -> None:
        routing = buffers.routing
        ops.linear(buffers.logits, x, self.router)
        ops.route(routing, buffers.logits, self.normalize)
        ops.linear(buffers.routed_inner, x, self.gate_up, routing)
        ops.linear(buffers.routed, buffers.routed_inner, self.down, routing)
        if self.shared:
            self.shared.through(ops, buffers.shared, x, buffers.shared_inner)
        shared = buffers.shared if self.shared else None
        ops.mix(out, buffers.routed, routing, shared, buffers.logits)
