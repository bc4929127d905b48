"""The block after attention: a gated MLP, or a mixture of experts (MoE)."""

from octavo.models.config import ExpertNames, ExpertsConfig, MlpNames
from octavo.models.forward_context import ForwardContext
from octavo.models.layers.layer_loader import LayerLoader
from octavo.models.loader.sharding import Span, fused
from octavo_kernels.ops import Gate, Precision, Rows


class Mlp:
    """down(activation(gate(x)) * up(x)): SwiGLU, or GeGLU if the activation is "GELU"."""

    def __init__(
        self, loader: LayerLoader, names: MlpNames, size: int, bias: bool, activation: str
    ) -> None:
        hidden, inner = loader.hidden, loader.shard.inner(size)
        gate, up, down = (f"{names.module}.{name}" for name in (names.gate, names.up, names.down))
        self.gate_up = loader.linear(fused([gate, up], [inner] * 2), hidden, bias, Gate[activation])
        self.down = loader.linear([(down, hidden)], inner, bias)

    def __call__(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.all_reduce(self.partial_sums(ctx, x, "output"))

    def partial_sums(self, ctx: ForwardContext, x: Rows, buffer: str) -> Rows:
        """Returns this rank's share of the result, in the buffer of that name."""
        return self.down(ctx, self.gate_up(ctx, x, "inner"), buffer)


class MoE:
    """The weighted sum of each token's top-k experts, plus a shared expert if there is one."""

    def __init__(self, loader: LayerLoader, names: ExpertNames, config: ExpertsConfig) -> None:
        checkpoint, hidden = loader.checkpoint, loader.hidden
        name = f"{loader.prefix}.{names.each.module}"
        router, self.shared = [(f"{name}.{names.router}", Span.whole(config.count))], None
        if config.shared_size:
            self.shared = Mlp(loader, names.shared, config.shared_size, False, "SILU")
            if names.shared_gate:  # its logit is one more output of the router
                router.append((f"{name}.{names.shared_gate}", Span.whole(1)))
        self.config, self.router = config, checkpoint.router(router, hidden)
        self.router_width = sum(outputs.size for _, outputs in router)
        self.inner, gate_ups, downs = loader.shard.inner(config.size), [], []
        for index in range(config.count):
            expert = name if names.stacked else f"{name}.experts.{index}"
            place = (index, config.count) if names.stacked else (0, 1)
            gate_up = [f"{expert}.{names.each.gate}", f"{expert}.{names.each.up}"]
            gate_ups.append([(n, s.among(*place)) for n, s in fused(gate_up, [self.inner] * 2)])
            downs.append([(f"{expert}.{names.each.down}", hidden.among(*place))])
        self.gate_up = checkpoint.experts(gate_ups, hidden, Gate.SILU)
        self.down = checkpoint.experts(downs, self.inner)

    def __call__(self, ctx: ForwardContext, x: Rows) -> Rows:
        ops, top_k = ctx.ops, self.config.top_k
        logits = ctx.buffer("router_logits", self.router_width, Precision.FULL)
        ops.linear(logits, x, self.router)
        routing = ctx.routing("experts", self.config.count, top_k)
        ops.moe_route(routing, logits, self.config.normalize)
        inner = ctx.buffer("routed_inner", self.inner.size, ctx.operand, top_k)
        ops.linear(inner, x, self.gate_up, routing)  # [tokens * top_k, intermediate]
        routed = ctx.buffer("routed", x.width, Precision.HALF, top_k)
        ops.linear(routed, inner, self.down, routing)  # [tokens * top_k, hidden]
        shared = self.shared.partial_sums(ctx, x, "shared") if self.shared else None
        out = ctx.buffer("output", x.width)
        ops.moe_sum(out, routed, routing, shared, logits)
        return ctx.all_reduce(out)
