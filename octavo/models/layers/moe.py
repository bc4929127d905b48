"""The mixture of experts (MoE)."""

import torch

from octavo.models.block_configs import ExpertsConfig
from octavo.models.forward_context import ForwardContext
from octavo.models.layers.layer_loader import LayerLoader
from octavo.models.layers.mlp import Mlp, gate_by_itself, up_parts
from octavo.models.loader.fused_experts import FusedExperts
from octavo.models.loader.sharding import Span
from octavo.models.tensor_names import ExpertNames
from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import Gate, Precision, Rows


class MoE:
    """The weighted sum of each token's top-k experts, plus a shared expert if there is one."""

    def __init__(
        self, loader: LayerLoader, names: ExpertNames, config: ExpertsConfig, activation: Gate
    ) -> None:
        self.config, self.activation, self.is_gated = config, activation, bool(names.each.gate)
        module = ".".join(filter(None, [loader.prefix, names.each.module]))
        router, self.shared = [(f"{module}.{names.router}", Span.whole(config.count))], None
        if config.shared_size:
            self.shared = Mlp(loader, names.shared, config.shared_size, False, activation)
            if names.shared_gate:  # its logit is one more output of the router
                router.append((f"{module}.{names.shared_gate}", Span.whole(1)))
        self.router = loader.checkpoint.router(router, loader.hidden, config.bias)
        self.router_width = sum(outputs.size for _, outputs in router)
        self.router_params = _load_router_params(loader, module, names, config)

        inputs, self.latent = Span.whole(config.latent_size or loader.hidden.size), None
        if config.latent_size:
            self.latent = (
                loader.linear([(f"{names.each.module}.fc1_latent_proj", inputs)], loader.hidden),
                loader.linear([(f"{names.each.module}.fc2_latent_proj", loader.hidden)], inputs),
            )
        self.inner = loader.shard.inner(config.size)
        self._load_experts(loader, module, names, inputs)

    def __call__(self, ctx: ForwardContext, x: Rows, router_input: Rows | None = None) -> Rows:
        ops, top_k = ctx.ops, self.config.top_k
        logits = ctx.buffer("router_logits", self.router_width, Precision.FULL)
        ops.linear(logits, router_input or x, self.router)
        routing = ctx.routing("experts", self.config.count, top_k)
        ops.moe_route(routing, logits, self.router_params)

        inputs = self.latent[0](ctx, x, "latent", ctx.operand) if self.latent else x
        kind = ctx.operand if self.is_gated else Precision.HALF
        inner = ctx.buffer("routed_inner", self.inner.size, kind, top_k)
        ops.linear(inner, inputs, self.up, routing)  # [tokens * top_k, intermediate]
        if not self.is_gated:
            inner = gate_by_itself(ctx, inner, self.activation)
        routed = ctx.buffer("routed", inputs.width, Precision.HALF, top_k)
        ops.linear(routed, inner, self.down, routing)  # [tokens * top_k, hidden]

        shared = self.shared.partial_sums(ctx, x, "shared") if self.shared else None
        if not self.latent:
            out = ctx.buffer("output", x.width)
            ops.moe_sum(out, routed, routing, shared, logits)
            return ctx.all_reduce(out)
        summed = ctx.buffer("latent_sum", inputs.width)
        ops.moe_sum(summed, routed, routing, None, logits)
        out = self.latent[1](ctx, ctx.as_operand(summed), "output")
        if shared:
            ops.add_and_gate(out, out, shared, Gate.NONE)
        return ctx.all_reduce(out)

    def _load_experts(
        self, loader: LayerLoader, module: str, names: ExpertNames, inputs: Span
    ) -> None:
        checkpoint, config, ups, downs = loader.checkpoint, self.config, [], []
        for index in range(config.count):
            expert = module if names.stacked else f"{module}.experts.{index}"
            place = (index, config.count) if names.stacked else (0, 1)
            ups.append([(n, s.among(*place)) for n, s in up_parts(expert, names.each, self.inner)])
            downs.append([(f"{expert}.{names.each.down}", inputs.among(*place))])
        tensors = checkpoint.tensors
        if any(f"{module}.experts.{name}" in tensors for name in ("down_proj", "down_proj_blocks")):
            shape = config.count, inputs.size, config.size
            tensors = FusedExperts(tensors, f"{module}.experts", names, shape)
        with checkpoint.reading(tensors):
            gate = self.activation if self.is_gated else Gate.NONE
            self.up = checkpoint.experts(ups, inputs, config.bias, gate)
            self.down = checkpoint.experts(downs, self.inner, config.bias)


def _load_router_params(
    loader: LayerLoader, module: str, names: ExpertNames, config: ExpertsConfig
) -> RouterParams:
    checkpoint, bias, scales = loader.checkpoint, None, None
    if config.routing_bias:
        bias = checkpoint.vector(checkpoint.floats(f"{module}.{names.routing_bias}", config.count))
    if names.scales:
        scales = checkpoint.vector(checkpoint.floats(f"{module}.{names.scales}", config.count))
    elif config.scale != 1:
        scales = checkpoint.vector(torch.full((config.count,), config.scale))
    grouping = config.groups, config.top_groups
    return RouterParams(config.normalize, config.sigmoid, bias, scales, *grouping, config.eps)
