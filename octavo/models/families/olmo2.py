"""OLMo 2: a Llama whose norms come after each block, with QK-norm over all heads at once."""

from typing import TYPE_CHECKING, ClassVar

from octavo.models.families.llama import Llama
from octavo.models.loader.sharding import Span

if TYPE_CHECKING:
    from torch import Tensor

    from octavo.models.forward_context import ForwardContext
    from octavo.models.layers.layer_loader import LayerLoader
    from octavo_kernels.ops import Rows


class Olmo2Layer:
    """A post-norm decoder layer: x += RMSNorm(attention(x)), and then x += RMSNorm(MLP(x))."""

    def __init__(self, family: Llama, loader: "LayerLoader") -> None:
        self.blocks = [
            (family.load_attention(loader), loader.norm("post_attention_layernorm")),
            (family.load_mlp(loader), loader.norm("post_feedforward_layernorm")),
        ]

    def __call__(self, ctx: "ForwardContext") -> None:
        from octavo_kernels.ops import Gate

        hidden = ctx.config.hidden_size
        for block, norm in self.blocks:
            # Adding zeros copies the float32 stream into the kind of buffer that a matmul reads.
            x = ctx.buffer("block_input", hidden, ctx.operand)
            ctx.ops.add_and_gate(x, ctx.residual, ctx.buffer("zeros", hidden), Gate.NONE)
            output = ctx.rms_norm("normed_output", block(ctx, x), norm)
            # Not `ctx.add`, which leaves the sum to a pre-norm that this layer does not have.
            ctx.ops.add_and_gate(ctx.residual, ctx.residual, output, Gate.NONE)


class Olmo2Qkv:
    """Queries and keys that each go through one RMSNorm over all their heads, and values.

    Since the norm reads every head, each tensor-parallel rank computes all queries and keys, and
    then keeps its own.
    """

    def __init__(self, loader: "LayerLoader") -> None:
        hidden, bias = loader.hidden, loader.config.qkv_bias
        queries, keys = loader.head_spans()
        self.normed = []
        for name, own in ("self_attn.q", queries), ("self_attn.k", keys):
            linear = loader.linear([(f"{name}_proj", Span.whole(own.total))], hidden, bias)
            self.normed.append((name, own, linear, loader.norm(f"{name}_norm", own.total)))
        self.values = loader.linear([("self_attn.v_proj", keys)], hidden, bias)

    def __call__(self, ctx: "ForwardContext", x: "Rows", buffer: str) -> "Rows":
        parts = []
        for name, own, linear, norm in self.normed:
            projected = linear(ctx, x, "projected")
            parts.append(ctx.rms_norm(name, projected, norm).data[:, own.start : own.stop])
        values = self.values(ctx, x, "values")
        parts.append(values.data[:, : values.width])
        out = ctx.buffer(buffer, sum(part.shape[1] for part in parts))

        def concatenate(rows: "Tensor") -> None:
            """Only copies, so that every sum is the kernels' own and stays batch invariant."""
            places = rows[:, : out.width].split([part.shape[1] for part in parts], dim=1)
            for place, part in zip(places, parts, strict=True):
                place.copy_(part[: len(rows)])

        ctx.ops.edit(out, concatenate)
        return out


class Olmo2(Llama):
    """OLMo 2. Its config.json reads as a Llama's does."""

    defaults: ClassVar = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    supported_keys = ("attention_bias",)

    def load_layer(self, loader: "LayerLoader") -> Olmo2Layer:
        return Olmo2Layer(self, loader)

    def load_qkv(self, loader: "LayerLoader") -> Olmo2Qkv:
        return Olmo2Qkv(loader)
