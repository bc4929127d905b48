"""Small random models of Gemma, Phi, Granite and OLMo, with all of their features switched on."""

import copy
import json

import torch
import transformers
from safetensors.torch import save_file

from octavo.models.loader.source import ModelSource
from tests.support.engines import VOCABULARY, save_tiny

GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 9, "sliding_window": 11}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 2.0, "tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
HYBRID = GRANITE | {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3}
HYBRID |= {"mamba_n_heads": 4, "mamba_d_state": 11, "mamba_chunk_size": 16}
HYBRID |= {"num_local_experts": 0, "shared_intermediate_size": 50}
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 7, 30]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
VISION |= {"num_attention_heads": 1, "patch_size": 14}

FAMILIES = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phi4-mini": (
        "phi3",
        {"partial_rotary_factor": 0.5, "rope_scaling": LONG_ROPE, "tie_word_embeddings": True}
        | {"original_max_position_embeddings": 256},
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | EXPERTS),
    "granite4": (
        "granitemoehybrid",
        HYBRID | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "granite4-h": ("granitemoehybrid", HYBRID | {"position_embedding_type": "nope"}),
    "granite4-h-moe": (
        "granitemoehybrid",
        HYBRID
        | EXPERTS
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3}
        | {"time_step_limit": (0.02, 0.3), "position_embedding_type": "rope"},
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
}


def save_family(folder, name, **changes):
    """Saves the model that `FAMILIES` has under this name, and returns transformers' own."""
    family, own = FAMILIES[name]
    model = save_tiny(folder, family, **copy.deepcopy(own | changes))
    for layer in model.model.layers:
        if mamba := getattr(layer, "mamba", None):  # as initialised, it forgets within two tokens
            mamba.dt_bias.data -= 4
            mamba.A_log.data -= torch.linspace(0, 4, len(mamba.A_log))
    model.save_pretrained(folder)
    return model


def save_with_vision(folder, **saving):
    """Saves a Gemma 3 with a vision tower, and returns transformers' model."""
    text = save_family(folder, "gemma3")
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder, **saving)
    return model


def save_plain_adapter(folder, model, layers, rank=3):
    """Saves a random LoRA adapter for these layers without PEFT, which a GPU machine may lack."""
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(layers):
            outputs, inputs = module.weight.shape
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(rank, inputs) / 3
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(outputs, rank) / 3
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return ModelSource(str(folder))


@torch.no_grad()
def logits(model, ids, **arguments):
    """transformers' logits at each position of one prompt."""
    return model(torch.tensor([ids]), use_cache=False, **arguments).logits[0]
