"""The blocks that only Gemma 4 has: its layer, its normed values and its per-layer embeddings."""

import math

import torch

from octavo.models.families.gemma import GemmaLayer
from octavo.models.families.llama import Llama
from octavo.models.forward_context import ForwardContext
from octavo.models.layers.layer_loader import LayerLoader
from octavo.models.layers.moe import MoE
from octavo.models.loader.sharding import Span
from octavo_kernels.ops import Gate, Rows


class Gemma4Layer(GemmaLayer):
    """A Gemma layer whose output is scaled. It may also have experts, and an input of its own."""

    def __init__(self, family: Llama, loader: LayerLoader) -> None:
        super().__init__(family, loader)
        self.experts = _ExpertsBesideMlp(family, loader) if loader.layer.sparse else None
        self.own_input = _PerLayerInput(loader) if loader.config.per_layer_input else None
        self.scalar = loader.checkpoint.constant(float(loader.floats("layer_scalar", 1)))

    def __call__(self, ctx: ForwardContext) -> None:
        x = self.attention(ctx, ctx.normed_residual(self.input_norm))
        ctx.add(ctx.rms_norm("normed_output", x, self.post_attention_norm))
        x = self.mlp(ctx, ctx.normed_residual(self.pre_mlp_norm))
        if self.experts:
            x = self.experts(ctx, x)
        ctx.add_now(ctx.rms_norm("normed_output", x, self.post_mlp_norm))
        if self.own_input:
            ctx.add_now(self.own_input(ctx))
        if self.scalar != 1:
            ctx.ops.scale(ctx.residual, self.scalar)


class Gemma4Qkv:
    """Queries, keys, and values that go through an RMSNorm with no weight.

    A layer that reads another layer's cache has only queries.
    """

    def __init__(self, loader: LayerLoader) -> None:
        layer, (queries, keys) = loader.layer, loader.head_spans()
        values = "k_proj" if loader.config.keys_are_values and not layer.window else "v_proj"
        parts = [("q_proj", queries), ("k_proj", keys), (values, keys)]
        if layer.shares_kv:
            del parts[1:]
            for name in "k_proj", "v_proj", "k_norm":  # published checkpoints have them anyway
                loader.checkpoint.skip(f"{loader.prefix}.self_attn.{name}")
        parts = [(f"self_attn.{name}", span) for name, span in parts]
        self.linear = loader.linear(parts, loader.hidden, loader.config.qkv_bias)
        self.values = queries.size + keys.size, layer.head_dim, keys.size // layer.head_dim
        self.ones = None if layer.shares_kv else loader.checkpoint.vector(torch.ones(keys.size))

    def __call__(self, ctx: ForwardContext, x: Rows, buffer: str) -> Rows:
        qkv = self.linear(ctx, x, buffer)
        if self.ones is not None:
            values = qkv.columns(*self.values)
            ctx.ops.norm_and_gate(values, values, self.ones, ctx.config.eps)
        return qkv


class PerLayerEmbeddings:
    """Makes a small input for each layer, from a second embedding and a projection of the first.

    Each is the sum of a normed projection and a scaled embedding, divided by the square root of 2.
    """

    def __init__(self, loader: LayerLoader) -> None:
        config, checkpoint = loader.config, loader.checkpoint
        self.size, self.layers = config.per_layer_input, len(config.layers)
        outputs = Span.whole(self.size * self.layers)
        name, tokens = f"{loader.prefix}.embed_tokens_per_layer", loader.shard.of(config.vocab_size)
        self.table = checkpoint.table(name, tokens, outputs.size)
        self.projection = loader.linear([("per_layer_model_projection", outputs)], loader.hidden)
        norm = loader.floats("per_layer_projection_norm.weight", self.size) / math.sqrt(2)
        self.norm = checkpoint.vector(norm.repeat(self.layers))

    def __call__(self, ctx: ForwardContext) -> None:
        ops, inputs, config = ctx.ops, _per_layer_inputs(ctx), ctx.config
        ops.embed(inputs, self.table, ctx.inputs.ids, ctx.inputs.last_tokens)
        ops.scale(ctx.all_reduce(inputs), math.sqrt(self.size / 2))
        projected = self.projection(ctx, ctx.as_operand(ctx.residual), "projected")
        each = projected.columns(0, self.size, self.layers)
        # Dividing the norm's input by sqrt(hidden_size) is the same as multiplying its epsilon.
        ops.norm_and_gate(each, each, self.norm, config.eps * config.hidden_size)
        ops.add_and_gate(inputs, inputs, projected, Gate.NONE)


class _PerLayerInput:
    """Gates one layer's own input by the residual stream, and projects it to the hidden size."""

    def __init__(self, loader: LayerLoader) -> None:
        size, hidden = Span.whole(loader.config.per_layer_input), loader.hidden
        self.columns = loader.index * size.size, size.size
        self.gate = loader.linear([("per_layer_input_gate", size)], hidden)
        self.projection = loader.linear([("per_layer_projection", hidden)], size)
        self.norm = loader.norm("post_per_layer_input_norm")

    def __call__(self, ctx: ForwardContext) -> Rows:
        gates = self.gate(ctx, ctx.as_operand(ctx.residual), "gates")
        own = _per_layer_inputs(ctx).columns(*self.columns)
        x = ctx.buffer("inner", gates.width, ctx.operand)
        ctx.ops.norm_and_gate(x.whole(), own, gates=gates.whole(), gate=Gate.GELU)
        return ctx.rms_norm("normed_output", self.projection(ctx, x, "output"), self.norm)


class _ExpertsBesideMlp:
    """Adds a mixture of experts to the dense MLP's output. Each has norms of its own."""

    def __init__(self, family: Llama, loader: LayerLoader) -> None:
        assert loader.config.experts
        self.moe = MoE(loader, family.expert_names, loader.config.experts, Gate.GELU)
        scale = loader.floats("router.scale", loader.hidden.size) / math.sqrt(loader.hidden.size)
        self.router_norm = loader.checkpoint.vector(scale)
        self.input_norm = loader.norm("pre_feedforward_layernorm_2")
        self.dense_norm = loader.norm("post_feedforward_layernorm_1")
        self.output_norm = loader.norm("post_feedforward_layernorm_2")

    def __call__(self, ctx: ForwardContext, dense: Rows) -> Rows:
        total = ctx.rms_norm("dense_output", dense, self.dense_norm)
        router_input = ctx.rms_norm("router_input", ctx.residual, self.router_norm, ctx.operand)
        routed = self.moe(ctx, ctx.normed_residual(self.input_norm), router_input)
        routed = ctx.rms_norm("normed_output", routed, self.output_norm)
        ctx.ops.add_and_gate(total, total, routed, Gate.NONE)
        return total


def _per_layer_inputs(ctx: ForwardContext) -> Rows:
    return ctx.kept("per_layer_inputs", ctx.config.per_layer_input * len(ctx.config.layers))
