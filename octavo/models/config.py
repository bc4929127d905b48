"""The records that describe a native model, and the functions that parse its config.json.

What the keys of config.json mean is up to the model's family (see `families/`). A value that would
change the model's maths in a way that is not implemented is refused, never ignored.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.errors import StartupError
from octavo.models.block_configs import ExpertsConfig, LatentConfig, RecurrentConfig
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.layers.rope import Rope
from octavo.models.loader.source import read_json
from octavo.models.quantization.modelopt import MODELOPT_FILE
from octavo.models.quantization.registry import read_format
from octavo.models.quantization.weight_format import WeightFormat
from octavo.models.registry import MULTIMODAL, load_family
from octavo.models.vision.config import VISION_FAMILIES
from octavo.models.vision.family import SpanConfig


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one decoder layer to the next."""

    heads: int  # of attention; 0 if the layer has none
    kv_heads: int
    head_dim: int  # with latent attention, the size of what is cached
    window: int  # of sliding window attention, in tokens; 0 for full attention
    rope: Rope | None  # None for no positional encoding (NoPE)
    mlp_size: int  # the intermediate size of its dense MLP; 0 if it has none
    sparse: bool  # whether it has a mixture of experts
    recurrent: RecurrentConfig | None = None  # the block that takes attention's place
    latent: LatentConfig | None = None
    shares_kv: bool = False  # whether it reads the cache of the last earlier layer with its window

    @property
    def kv_values(self) -> int:
        """How many elements it caches for each token."""
        if self.shares_kv or not self.heads:
            return 0
        return self.kv_heads * self.head_dim * (1 if self.latent else 2)

    def mixer_parameters(self, hidden: int) -> int:
        """The weights of its attention or its recurrent block."""
        if self.recurrent:
            return self.recurrent.parameters(hidden)
        if self.latent:
            return self.latent.parameters(hidden, self.heads)
        return hidden * (2 * self.heads * self.head_dim + self.kv_values)


@dataclass(frozen=True)
class Scales:
    """A model's constant multipliers and soft caps.

    A soft cap c turns x into c * tanh(x / c), and 0 means none.
    """

    embedding: float = 1.0
    residual: float = 1.0  # of each block's output, as it is added to the residual stream
    scores: float | None = None  # of attention; by default 1 / sqrt(head_dim)
    score_cap: float = 0.0
    logits: float = 1.0
    logit_cap: float = 0.0
    queries: tuple[float, int] | None = None  # by position: the kernels' `QueryScaling`


@dataclass(frozen=True)
class ModelConfig:
    """A native model, apart from its weights. Its `repr` goes into the fingerprint.

    `heads`, `kv_heads` and `head_dim` are the sizes that config.json states for the whole model,
    and serve for estimates. Each layer and its KV cache are built from the layer's own.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    eps: float  # of RMSNorm
    max_model_len: int  # the longest context that the layers' RoPE frequencies serve
    scales: Scales
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool  # whether each query head and key head goes through an RMSNorm
    tied_embeddings: bool
    experts: ExpertsConfig | None
    gated_mlp: bool = True
    gated_attention: bool = False  # whether a sigmoid gate multiplies attention's output
    keys_are_values: bool = False  # whether full attention takes its values from `k_proj`
    per_layer_input: int = 0  # the size of the embedding that each layer has of its own
    stored: WeightFormat | None = None  # the checkpoint's weight format, if it is quantised
    multimodal: bool = False  # whether the text model is a part of a larger one
    spans: SpanConfig = SpanConfig()  # noqa: RUF009

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def has_recurrent_state(self) -> bool:
        return any(layer.recurrent for layer in self.layers)

    @property
    def state_floats(self) -> int:
        """The size of one sequence's recurrent states, over all layers."""
        return sum(layer.recurrent.state_floats for layer in self.layers if layer.recurrent)

    def weight_type(self, quantization: str) -> str:
        """Returns the type that its weights have in memory, under that setting."""
        if not self.stored or quantization == "none":
            return quantization
        stored = self.stored.weight_type
        return "w8a8" if (stored, quantization) == ("int8", "w8a8") else stored

    def freed_window(self, context: int) -> int:
        """Returns the sliding window whose layers free the blocks that it has passed, or else 0."""
        window = max(layer.window for layer in self.layers)
        return 0 if self.has_recurrent_state or window >= context else window

    def kv_values(self, context: int) -> int:
        """Returns how many key and value elements a sequence of so many tokens needs cached."""
        return sum(each.kv_values * min(context, each.window or context) for each in self.layers)

    @property
    def active_layer_parameters(self) -> int:
        """The layers' parameters that one token uses, divided by the number of attention layers."""
        return self.active_parameters // sum(bool(layer.heads) for layer in self.layers)

    @property
    def active_parameters(self) -> int:
        """The parameters of all layers that one token uses."""
        return self._layer_parameters(self.experts.top_k if self.experts else 0)

    @property
    def parameters(self) -> int:
        """The number of weights in all matrices. Norms, biases and routers are left out."""
        experts = self.experts.count if self.experts else 0
        return self.table_parameters + self._layer_parameters(experts)

    @property
    def table_parameters(self) -> int:
        """The number of weights in the embeddings and the output layer."""
        width = self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.vocab_size * (width + len(self.layers) * self.per_layer_input)

    def _layer_parameters(self, experts: int) -> int:
        """The parameters of all layers, counting so many experts in each MoE."""
        hidden, matrices, moe = self.hidden_size, 3 if self.gated_mlp else 2, 0
        if each := self.experts:
            routed = experts * each.size * (each.latent_size or hidden)
            moe = matrices * (routed + each.shared_size * hidden) + 2 * each.latent_size * hidden
        total = 0
        for layer in self.layers:
            gates = layer.heads * layer.head_dim if self.gated_attention else 0
            total += hidden * (matrices * layer.mlp_size + gates + 3 * self.per_layer_input)
            total += layer.mixer_parameters(hidden) + (moe if layer.sparse else 0)
        return total


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, context: int | None = None
) -> ModelConfig:
    """Parses the config.json in a model's folder, with `hf_overrides` merged in."""
    modelopt = read_json(folder / MODELOPT_FILE, optional=True)
    return parse_config(read_config_json(folder, overrides), modelopt, context)


def parse_config(
    raw: dict[str, Any], modelopt: Mapping[str, Any] | None = None, context: int | None = None
) -> ModelConfig:
    """Parses the contents of a config.json, or raises `NotNativeError` if no family can run it.

    `context` is the `max_model_len` asked for. LongRoPE has other frequencies for a context beyond
    the one that it was trained on.
    """
    with reading_config():
        text = raw
        if raw["model_type"] in MULTIMODAL:
            inner = MULTIMODAL[raw["model_type"]]
            text = {"model_type": inner} | load_family(inner).text_config(raw)
        family = load_family(text["model_type"])
        stored = read_format(raw, modelopt or {})
        config: ModelConfig = family.parse(text, context)
        if (vision := VISION_FAMILIES.get(raw["model_type"])) and raw.get("vision_config"):
            config = replace(config, spans=vision.span_config(raw))
        return replace(config, stored=stored, multimodal=text is not raw)


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    """Turns the errors that a missing or malformed key causes into a `StartupError`."""
    try:
        yield
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise StartupError(f"config.json holds a malformed value: {error}") from error


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """Returns the ids of a key such as `eos_token_id`, which holds one id, a list or null."""
    if value is None:
        return ()
    return tuple(map(int, value)) if isinstance(value, list) else (int(value),)
