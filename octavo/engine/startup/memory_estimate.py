"""Estimates a model's memory from its config alone, before anything is downloaded or loaded."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from octavo.engine.config import EngineConfig
from octavo.errors import StartupError
from octavo.models.config import ModelConfig
from octavo.models.loader.sharding import Shard
from octavo.models.quantization.weight_format import WeightFormat

GIB = 2**30
# The bytes of a weight under each quantisation. Any other leaves it as `dtype` says.
QUANTIZED_BYTES = {
    "fp8": 1,
    "int8": 1,
    "w8a8": 1,
    "bnb-int8": 1,
    "int4": 0.6,
    "nf4": 0.53,
    "fp4": 0.53,
}
# Common cards, and the memory that their driver reports, in GiB.
CARDS = {
    "L4, A10G, RTX 4090": 22,
    "RTX 5090": 31.5,
    "A100 40GB": 39.5,
    "L40S, RTX 6000 Ada": 44.5,
    "H100, A100 80GB": 79,
    "H200": 139.5,
    "B200": 178,
}
_CARD_OVERHEAD = 2 * GIB  # the CUDA context, a step's buffers and the CUDA graphs
_CARD_COUNTS = 1, 2, 4, 8
_USEFUL_CONTEXT = 8192  # tokens; a card that holds fewer does not count as fitting


class Fit(NamedTuple):
    """How a model fits on some cards of one kind."""

    cards: int
    cache_bytes: int  # what is left for the KV cache, on all of them
    longest_context: int


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of a model. Of one that is not native, only the weights' size is known."""

    config: EngineConfig
    model: ModelConfig | None
    weight_bytes: int

    @classmethod
    def of_native(cls, config: EngineConfig, model: ModelConfig) -> "MemoryEstimate":
        """Counts a native model's weights, in the types that they will have in memory."""
        quantized = weight_bytes_each(config, model.stored)
        # A quantised checkpoint's embedding and output layer stay as it has them.
        is_plain = model.stored and not config.source.is_gguf
        tables = model.table_parameters * (float_bytes(config) if is_plain else max(quantized, 1))
        layers = (model.parameters - model.table_parameters) * quantized
        return cls(config, model, int(tables + layers))

    def sequence_bytes(self, tokens: int) -> int:
        """The KV cache and the recurrent state of one sequence of so many tokens."""
        if not self.model:
            return 0
        each = 1 if self.config.kv_cache_dtype == "fp8" else float_bytes(self.config)
        return self.model.kv_values(tokens) * each + self.model.state_floats * 4

    def on_cards(self, card_gib: float, context: int) -> Fit | None:
        """Returns the fit on the fewest cards of a size that serve the model, if up to 8 do."""
        usable = int(card_gib * GIB * self.config.gpu_memory_share) - _CARD_OVERHEAD
        for count in _CARD_COUNTS if self.config.gpu_fraction == 1 else [1]:
            if rank := self.of_one_rank(count):
                left = usable - rank.weight_bytes
                longest = bisect.bisect(range(1, context + 1), left, key=rank.sequence_bytes)
                if longest >= min(context, _USEFUL_CONTEXT):
                    return Fit(count, left * count, longest)
        return None

    def of_one_rank(self, ranks: int) -> "MemoryEstimate | None":
        """Returns the first rank's share, or None if the model cannot be split so."""
        if not self.model:
            return self if ranks == 1 else None
        try:
            return self.of_native(self.config, Shard(0, ranks).narrow(self.model))
        except StartupError:
            return None


def weight_bytes_each(config: EngineConfig, stored: WeightFormat | None) -> float:
    """The size in memory of one weight of a native model's layers."""
    if stored and config.quantization != "none":
        return stored.bits / 8
    return QUANTIZED_BYTES.get(config.quantization, float_bytes(config))


def float_bytes(config: EngineConfig) -> int:
    """The size of a value that is not quantised."""
    return 4 if config.dtype == "float32" else 2


def gib(size: float) -> str:
    """Formats a number of bytes for a message."""
    return f"{size / GIB:.2f} GiB"
