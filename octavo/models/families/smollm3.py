"""SmolLM3, a Llama in which some layers have no positional encoding (NoPE)."""

from typing import ClassVar

from octavo.models.families.llama import Llama
from octavo.models.hf_config.values import HfConfig


class SmolLM3(Llama):
    """SmolLM3. With `use_sliding_window`, the layers without RoPE have the window."""

    defaults: ClassVar = {"max_position_embeddings": 32768, "rope_theta": 2e6}
    defaults |= {"tie_word_embeddings": True, "num_key_value_heads": 4}

    def has_window(self, hf: HfConfig, index: int) -> bool:
        enabled = bool(hf.get("use_sliding_window"))
        return hf.is_sliding(index, default=enabled and not self.has_rope(hf, index))

    def has_rope(self, hf: HfConfig, index: int) -> bool:
        if listed := hf.get("no_rope_layers"):
            return bool(listed[index])  # despite its name, 1 marks a layer that has RoPE
        return bool((index + 1) % hf.get("no_rope_layer_interval", 4) != 0)
