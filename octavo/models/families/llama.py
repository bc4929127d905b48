"""Llama, which is also the base class of every other family."""

from typing import TYPE_CHECKING, Any, ClassVar

from octavo.errors import NotNativeError
from octavo.models.config import (
    ExpertNames,
    ExpertsConfig,
    LayerConfig,
    MambaConfig,
    MlpNames,
    ModelConfig,
    Scales,
)
from octavo.models.hf_config.values import HfConfig, refuse_unsupported
from octavo.models.layers.rope import Rope, read_ropes
from octavo.models.loader.sharding import fused

if TYPE_CHECKING:
    from octavo.models.forward_context import Block, ForwardContext, Layer, Projection
    from octavo.models.layers.layer_loader import LayerLoader


class LlamaLayer:
    """A pre-norm decoder layer: x += attention(RMSNorm(x)), and then x += MLP(RMSNorm(x))."""

    def __init__(self, family: "Llama", loader: "LayerLoader") -> None:
        self.input_norm = loader.norm("input_layernorm")
        self.post_attention_norm = loader.norm("post_attention_layernorm")
        self.attention, self.mlp = family.load_attention(loader), family.load_mlp(loader)

    def __call__(self, ctx: "ForwardContext") -> None:
        ctx.add(self.attention(ctx, ctx.normed_residual(self.input_norm)))
        ctx.add(self.mlp(ctx, ctx.normed_residual(self.post_attention_norm)))


class Llama:
    """A model family: how its config.json is parsed, and how its layers are loaded.

    A subclass overrides the attributes and methods in which its architecture differs. The `parse`
    and `has` methods run without torch. The `load` methods run only where the model does.
    """

    # What transformers assumes for the keys that config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    # Which of the bias keys, and of the keys in `NEUTRAL_VALUES`, the family implements.
    supported_keys: tuple[str, ...] = ("attention_bias", "mlp_bias")
    # The key that names the MLP's activation, and the values of it that mean `activation`.
    activation_key, activation_names = "hidden_act", ("silu", "swish")
    activation = "SILU"  # a member of the kernels' `Gate`
    intermediate_size_key = "intermediate_size"
    # Keys for the number of experts. Where two are given, transformers takes the first.
    expert_count_keys: tuple[str, ...] = ("num_local_experts",)
    rope_aliases: ClassVar[dict[str, str]] = {}  # the family's own names for RoPE types
    rope_per_layer_type = False  # whether sliding window layers have RoPE parameters of their own
    qk_norm = False  # whether each query head and key head goes through an RMSNorm
    zero_centered_norms = False  # whether RMSNorm multiplies by 1 + weight

    # Tensor names, within a layer. A name that is repeated is one fused tensor.
    qkv_names = "q_proj", "k_proj", "v_proj"
    mlp_names = MlpNames()
    expert_names = ExpertNames()

    def parse(self, raw: dict[str, Any], context: int | None) -> ModelConfig:
        """Parses the contents of config.json. `context` is the `max_model_len` asked for."""
        refuse_unsupported(raw, self.supported_keys)
        if (name := raw.get(self.activation_key)) not in (None, *self.activation_names):
            raise NotNativeError(f"{self.activation_key} = {name!r} has no native code")
        hf = HfConfig({"rope_theta": 1e4, "rms_norm_eps": 1e-6} | self.defaults | raw)
        counts = [raw[key] for key in self.expert_count_keys if key in raw]
        hf["num_experts"] = counts[0] if counts else self.defaults.get("num_experts")

        heads, kv_heads, head_dim = hf.head_sizes()
        ropes = read_ropes(hf, head_dim, context)
        layers = tuple(self.parse_layer(hf, i, ropes) for i in range(hf.size("num_hidden_layers")))
        if all(layer.mamba for layer in layers):
            raise NotNativeError("a model with no attention layer has no native code")
        enabled = {key for key in self.supported_keys if hf.get(key)}
        return ModelConfig(
            model_type=hf["model_type"],
            vocab_size=hf.size("vocab_size"),
            hidden_size=hf.size("hidden_size"),
            intermediate_size=hf.size(self.intermediate_size_key),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layers=layers,
            eps=float(hf["rms_norm_eps"]),
            max_model_len=ropes[0].max_model_len,
            scales=self.parse_scales(hf),
            qkv_bias="attention_bias" in enabled or self.has_qkv_bias(hf),
            output_bias="attention_bias" in enabled,
            mlp_bias="mlp_bias" in enabled,
            tied_embeddings=bool(hf.get("tie_word_embeddings")),
            experts=self.parse_experts(hf) if any(layer.sparse for layer in layers) else None,
        )

    def parse_layer(self, hf: HfConfig, index: int, ropes: tuple[Rope, Rope]) -> LayerConfig:
        """Describes one layer. `ropes` are for full attention and for sliding window attention."""
        window, rope = 0, ropes[0]
        if self.has_window(hf, index):
            window, rope = int(hf.get("sliding_window") or 0), ropes[1]
        if window < 0:
            raise ValueError(f"sliding_window = {window} is negative")
        sparse, mamba = self.has_experts(hf, index), self.parse_mamba(hf, index)
        rotates = self.has_rope(hf, index) and not mamba
        return LayerConfig(*hf.head_sizes(), window, rope if rotates else None, sparse, mamba)

    def parse_scales(self, hf: HfConfig) -> Scales:
        return Scales()

    def parse_experts(self, hf: HfConfig) -> ExpertsConfig:
        """Describes the MoE. It is called only if some layer has experts."""
        count, top_k = hf.size("num_experts"), hf.size("num_experts_per_tok")
        if top_k > count:
            raise ValueError(f"num_experts_per_tok = {top_k} is more than the {count} experts")
        return ExpertsConfig(count, top_k, hf.size("intermediate_size"))

    def parse_mamba(self, hf: HfConfig, index: int) -> MambaConfig | None:
        """Describes a layer's Mamba-2 block, or returns None if the layer has attention."""
        return None

    def has_rope(self, hf: HfConfig, index: int) -> bool:
        """Whether a layer's attention has rotary position embeddings."""
        return True

    def has_window(self, hf: HfConfig, index: int) -> bool:
        """Whether a layer has sliding window attention."""
        return False

    def has_experts(self, hf: HfConfig, index: int) -> bool:
        """Whether a layer has a mixture of experts in place of an MLP."""
        return False

    def has_qkv_bias(self, hf: HfConfig) -> bool:
        """Whether queries, keys and values have a bias even without `attention_bias`."""
        return False

    def load_layer(self, loader: "LayerLoader") -> "Layer":
        return LlamaLayer(self, loader)

    def load_attention(self, loader: "LayerLoader") -> "Block":
        """Loads the block that mixes a sequence's tokens. It declares the layer's KV cache spec."""
        from octavo.models.layers.attention import Attention
        from octavo.models.layers.mamba import Mamba

        if loader.layer.mamba:
            return Mamba(loader, loader.layer.mamba)
        return Attention(loader, self.load_qkv, self.qk_norm)

    def load_qkv(self, loader: "LayerLoader") -> "Projection":
        """Loads what computes this rank's queries, keys and values, side by side in one buffer."""
        queries, keys = loader.head_spans()
        names = [f"self_attn.{name}" for name in self.qkv_names]
        parts = fused(names, [queries, keys, keys])
        return loader.linear(parts, loader.hidden, loader.config.qkv_bias)

    def load_mlp(self, loader: "LayerLoader") -> "Block":
        from octavo.models.layers.mlp import Mlp, MoE

        config = loader.config
        if config.experts and loader.layer.sparse:
            return MoE(loader, self.expert_names, config.experts)
        size = config.intermediate_size
        return Mlp(loader, self.mlp_names, size, config.mlp_bias, self.activation)
