"""The model registry: the class in `families/` that implements each `model_type` natively.

A model whose type is not listed runs on the transformers backend. Classes are named by strings and
imported on first use, as their modules import `config`, which imports this one.
"""

import pkgutil
from typing import Any

from octavo.errors import NotNativeError

FAMILIES = {
    "deepseek_v3": "octavo.models.families.deepseek:DeepseekV3",
    "gemma2": "octavo.models.families.gemma:Gemma2",
    "gemma3_text": "octavo.models.families.gemma:Gemma3",
    "gemma4_text": "octavo.models.families.gemma4:Gemma4",
    "glm4_moe": "octavo.models.families.deepseek:Glm4Moe",
    "glm4_moe_lite": "octavo.models.families.deepseek:Glm4MoeLite",
    "gpt_oss": "octavo.models.families.gpt_oss:GptOss",
    "granite": "octavo.models.families.granite:Granite",
    "granitemoe": "octavo.models.families.granite:GraniteMoe",
    "granitemoehybrid": "octavo.models.families.granite:GraniteMoeHybrid",
    "lfm2": "octavo.models.families.lfm2:Lfm2",
    "lfm2_moe": "octavo.models.families.lfm2:Lfm2Moe",
    "llama": "octavo.models.families.llama:Llama",
    "minimax_m2": "octavo.models.families.minimax:MiniMaxM2",
    "ministral3": "octavo.models.families.mistral:Ministral3",
    "mistral": "octavo.models.families.mistral:Mistral",
    "mixtral": "octavo.models.families.mistral:Mixtral",
    "nemotron_h": "octavo.models.families.nemotron_h:NemotronH",
    "olmo2": "octavo.models.families.olmo2:Olmo2",
    "phi3": "octavo.models.families.phi3:Phi3",
    "qwen2": "octavo.models.families.qwen:Qwen2",
    "qwen2_moe": "octavo.models.families.qwen:Qwen2Moe",
    "qwen3": "octavo.models.families.qwen:Qwen3",
    "qwen3_5_moe_text": "octavo.models.families.qwen3_5:Qwen35Moe",
    "qwen3_5_text": "octavo.models.families.qwen3_5:Qwen35",
    "qwen3_moe": "octavo.models.families.qwen:Qwen3Moe",
    "qwen3_next": "octavo.models.families.qwen3_5:Qwen3Next",
    "qwen3_vl_moe_text": "octavo.models.families.qwen:Qwen3VlMoe",
    "qwen3_vl_text": "octavo.models.families.qwen:Qwen3Vl",
    "smollm3": "octavo.models.families.smollm3:SmolLM3",
}
# Multimodal types, each with the family whose `text_config` finds its language model.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}


def load_family(model_type: str) -> Any:
    """Returns the family of a `model_type`: an instance of `families.llama.Llama` or a subclass.

    The result is untyped because that class's annotations name torch's types, and import-linter
    would take them for an import of torch by everything that parses a config.
    """
    if model_type not in FAMILIES:
        raise NotNativeError(f"model_type {model_type!r} has no native code")
    return pkgutil.resolve_name(FAMILIES[model_type])()
