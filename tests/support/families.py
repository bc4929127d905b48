"""Small random models of the families that differ most from Llama, with all their features on."""

import copy
import json

import torch
import transformers
from safetensors.torch import save_file

from octavo.models.loader.source import ModelSource
from tests.support.engines import TINY, VOCABULARY, save_tiny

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
SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 1]}
MROPE |= {"mrope_interleaved": True}
DELTA = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA |= {"num_hidden_layers": 3, "head_dim": 24, "linear_key_head_dim": 10}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 14}
DELTA_MOE = DELTA | SPARSE | {"num_experts": 5, "shared_expert_intermediate_size": 50}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
GEMMA4 |= {"head_dim": 12, "global_head_dim": 24, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"final_logit_softcapping": 5.0, "use_bidirectional_attention": "vision"}
GEMMA4_KV = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SIGMOID = SPARSE | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2}
SIGMOID |= {"routed_scaling_factor": 1.7}
LATENT = SIGMOID | {"num_key_value_heads": 6, "kv_lora_rank": 22, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 10, "v_head_dim": 14}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "mscale": 1.0}
YARN |= {"original_max_position_embeddings": 32, "mscale_all_dim": 0.7}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 10, "ssm_state_size": 11, "n_groups": 2}
NEMOTRON |= {"head_dim": 12, "chunk_size": 16}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}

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
    "qwen3.5": ("qwen3_5_text", DELTA | {"rope_parameters": MROPE, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_MOE | {"attention_bias": True}),
    "qwen3-next": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "gemma4": ("gemma4_text", GEMMA4_KV),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4_KV | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2} | SPARSE,
    ),
    "gemma4-e": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": GEMMA4["layer_types"] * 2, "num_hidden_layers": 4}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "pad_token_id": 0}
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gpt-oss": ("gpt_oss", EXPERTS | {"head_dim": 12, "sliding_window": 11}),
    "glm4-moe": (
        "glm4_moe",
        SIGMOID
        | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 26, "first_k_dense_replace": 1}
        | {"rope_parameters": YARN, "attention_bias": True},
    ),
    "minimax-m2": ("minimax_m2", EXPERTS | {"head_dim": 12, "partial_rotary_factor": 0.5}),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M-", "use_bias": True}),
    "nemotron3": (
        "nemotron_h",
        NEMOTRON
        | SIGMOID
        | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 50}
        | {"moe_latent_size": 28},
    ),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 30}),
    "lfm2-moe": ("lfm2_moe", LFM2 | SPARSE | {"num_experts": 5, "num_dense_layers": 1}),
    "ministral3": (
        "ministral3",
        {"head_dim": 12, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    ),
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 72, "deepstack_visual_indexes": [0], "patch_size": 2}
QWEN_VL = {"head_dim": 12, "rope_parameters": MROPE}
# Multimodal models by type: their text model's type and sizes, and their vision tower's sizes.
WRAPPERS = {
    "gemma3": (*FAMILIES["gemma3"], VISION),
    "gemma4": (*FAMILIES["gemma4-e"], VISION | {"num_key_value_heads": 1, "head_dim": 8}),
    "idefics3": ("llama", {"pad_token_id": 0}, VISION),
    "mistral3": (*FAMILIES["ministral3"], VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (*FAMILIES["qwen3.5"], QWEN_VISION),
    "qwen3_5_moe": (*FAMILIES["qwen3.5-moe"], QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", QWEN_VL, QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN_VL | SPARSE | {"num_experts": 5}, QWEN_VISION),
    "smolvlm": ("llama", {"pad_token_id": 0}, VISION),
}


def save_family(folder, name, **changes):
    """Saves the model that `FAMILIES` has under this name, and returns transformers' own."""
    family, own = FAMILIES[name]
    model = save_tiny(folder, family, **copy.deepcopy(own | changes))
    _perturb(model)
    model.save_pretrained(folder)
    return model


def _perturb(model):
    """Moves what `save_tiny` leaves at a neutral value, or at one that would hide a fault."""
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):  # as initialised, a state forgets within two tokens
            tensor -= 4
        elif name.endswith("A_log"):
            tensor -= torch.linspace(0, 4, len(tensor))
        elif name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith(("proj_bias", "sinks")):  # gpt-oss's, so large that its clamps act
            tensor += (4 if "gate_up" in name else 1) * torch.randn_like(tensor)


def save_with_vision(folder, name="gemma3", changes=(), **saving):
    """Saves the multimodal model that `WRAPPERS` has under this name, and returns transformers'."""
    family, own, vision = WRAPPERS[name]
    text = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY | own))
    outer = {"text_config": text.to_dict(), "vision_config": dict(vision)}
    outer |= {"tie_word_embeddings": name.startswith("gemma"), "mm_tokens_per_image": 4}
    outer |= dict(changes)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **outer)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    _perturb(model)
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
