"""The block after attention: one gated MLP, or a mixture of them."""

from typing import Any

from torch import Tensor

from octavo.models.config import ExpertsConfig, ModelConfig
from octavo.models.layers.linear import Adapting
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.sharding import Part, Shard, Span, fused
from octavo.models.registry import ExpertNames, MlpNames
from octavo_kernels.ops import Gate, Kind, Ops, Rows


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
        gated = bool(experts.shared_size and config.family.experts.shared_gate)
        self.logits = ops.rows(capacity, experts.count + gated, count)
        self.routed_inner = ops.rows(capacity, experts.size, count, operand, experts.choices)
        self.routed = ops.rows(capacity, config.hidden_size, count, Kind.NARROW, experts.choices)
        if experts.shared_size:
            self.shared_inner = ops.rows(capacity, experts.shared_size, count, operand)
            self.shared = ops.rows(capacity, config.hidden_size, count, Kind.NARROW)


class Mlp:
    def __init__(
        self,
        checkpoint: Checkpoint,
        layer: str,
        names: MlpNames,
        hidden: Span,
        inner: Span,
        bias: bool = False,
        gate: Gate = Gate.SILU,
    ) -> None:
        name = f"{layer}.{names.module}"
        self.gate_up = checkpoint.linear(_gate_up(name, names, inner), hidden, bias, gate)
        self.down = checkpoint.linear([(f"{name}.{names.down}", hidden)], inner, bias)

    def __call__(
        self, ops: Ops[Any, Any], out: Rows, x: Rows, adapting: Adapting | None, buffers: MlpBuffers
    ) -> None:
        self.through(ops, out, x, adapting, buffers.inner)

    def through(
        self, ops: Ops[Any, Any], out: Rows, x: Rows, adapting: Adapting | None, inner: Rows
    ) -> None:
        self.gate_up(ops, inner, x, adapting)
        self.down(ops, out, inner, adapting)


class MoE:
    def __init__(
        self,
        checkpoint: Checkpoint,
        layer: str,
        names: ExpertNames,
        hidden: Span,
        config: ExpertsConfig,
        shard: Shard,
    ) -> None:
        name = f"{layer}.{names.each.module}"
        router, self.shared = [(f"{name}.{names.router}", Span.whole(config.count))], None
        if config.shared_size:
            router += [(f"{name}.{names.shared_gate}", Span.whole(1))] * bool(names.shared_gate)
            inner = shard.inner(config.shared_size)
            self.shared = Mlp(checkpoint, layer, names.shared, hidden, inner)
        self.router, self.normalize = checkpoint.router(router, hidden), config.normalize
        inner, gate_ups, downs = shard.inner(config.size), [], []
        for index in range(config.count):
            own = name if names.stacked else f"{name}.experts.{index}"
            place = (index, config.count) if names.stacked else (0, 1)
            gate_ups.append([(n, s.among(*place)) for n, s in _gate_up(own, names.each, inner)])
            downs.append([(f"{own}.{names.each.down}", hidden.among(*place))])
        self.gate_up = checkpoint.experts(gate_ups, hidden, Gate.SILU)
        self.down = checkpoint.experts(downs, inner)

    def __call__(
        self, ops: Ops[Any, Any], out: Rows, x: Rows, adapting: Adapting | None, buffers: MlpBuffers
    ) -> None:
        routing = buffers.routing
        ops.linear(buffers.logits, x, self.router)
        ops.route(routing, buffers.logits, self.normalize)
        ops.linear(buffers.routed_inner, x, self.gate_up, routing)
        ops.linear(buffers.routed, buffers.routed_inner, self.down, routing)
        if self.shared:
            self.shared.through(ops, buffers.shared, x, adapting, buffers.shared_inner)
        shared = buffers.shared if self.shared else None
        ops.mix(out, buffers.routed, routing, shared, buffers.logits)


def _gate_up(module: str, names: MlpNames, inner: Span) -> list[Part]:
    return fused([f"{module}.{names.gate}", f"{module}.{names.up}"], [inner, inner])
