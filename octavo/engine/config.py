"""The engine's settings. octavo.config.settings documents them and checks their ranges."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource

# What to tell a user who is left with the reference ops, by device.
KERNEL_REQUIREMENTS = {
    "cpu": "The native kernels need a C++ compiler when octavo is installed.",
    "cuda": "The Triton kernels need Triton, compute capability 8.0 and a 16-bit dtype.",
}


@dataclass(frozen=True)
class EngineConfig:
    """What an engine is built from. A field that is None is resolved from the model and machine."""

    source: ModelSource
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    backend: str = "auto"
    node_cache_gib: float = 0
    lora_modules: Mapping[str, ModelSource] = field(default_factory=dict)
    max_loras: int = 0
    max_lora_rank: int = 16
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str = "fp8"
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    overlap: bool | None = None  # whether a step is launched before the last one's tokens are read
    kernels: str | None = None
    threads: int | None = None
    replicas_per_machine: int = 1  # each rank counts as one
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    gpu_fraction: float = 1.0
    block_size: int = 16
    num_blocks: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    disable_prefix_caching: bool = False
    disable_speculation: bool = False
    draft_model: ModelSource | None = None
    # Lets a native model take `Request.spans`, for one more op in each step. Images need it.
    enable_embedding_spans: bool = False

    @property
    def gpu_memory_share(self) -> float:
        """The share of a whole GPU's memory that this engine may use."""
        return self.gpu_memory_utilization * self.gpu_fraction

    def for_draft_model(self) -> "EngineConfig":
        """Returns the config that loads the draft model, without what is only for the main one."""
        assert self.draft_model
        config = replace(
            self, source=self.draft_model, draft_model=None, enable_embedding_spans=False
        )
        return replace(config, hf_overrides={}, lora_modules={}, max_loras=0, max_model_len=None)

    def context_length(self, positions: int) -> int:
        """Returns the `max_model_len` to serve, for a model that has so many positions."""
        if self.max_model_len and self.max_model_len > positions:
            raise StartupError(
                f"max_model_len is {self.max_model_len}, "
                f"but the model's positions end at {positions}"
            )
        return self.max_model_len or positions
