"""Writes GGUF files with llama.cpp's own Python package, from small transformers models."""

import json

import gguf
import torch

TYPES = gguf.GGMLQuantizationType


def write_gguf(path, model, tokenizer_folder, type_of=lambda name: TYPES.Q4_0, split=0, **keys):
    """Writes a Llama or Qwen model, with the BPE vocabulary in `tokenizer_folder`.

    `split` is the most tensors in one part. `keys` are strings to add to the metadata, or replace.
    """
    config = model.config
    architecture = config.model_type.replace("_", "")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim := model.model.layers[0].self_attn.head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_vocabulary(writer, tokenizer_folder, config.vocab_size)
    for key, value in keys.items():
        writer.kv_data[0].pop(key, None)
        writer.add_string(key, value)
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        name, tensor = names.get_name(name, (".weight", ".bias")), tensor.detach()
        if architecture == "llama" and ("attn_q" in name or "attn_k" in name):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = type_of(name) if tensor.ndim == 2 else TYPES.F32
        writer.add_tensor(name, quantized(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(tensor, kind):
    """The package cannot quantise to every type. Those get random bytes, with small scales."""
    if kind.name in ("Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        shape = len(tensor), tensor.shape[1] // weights
        blocks = torch.randint(256, (*shape, size), dtype=torch.uint8)
        scales = {"Q4_K": [3, 22], "Q5_K": [1.5, 23], "IQ4_NL": [8]}.get(kind.name, [0.5])
        halves = (1e-4 * torch.tensor(scales) * (0.5 + torch.rand(*shape, 1))).half()
        start = size - 2 if kind.name == "Q6_K" else 0
        blocks[..., start : start + 2 * len(scales)] = halves.view(torch.uint8)
        return blocks.flatten(1).numpy()
    return gguf.quants.quantize(tensor.numpy(), kind)


def add_vocabulary(writer, folder, size):
    described = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(described["model"]["vocab"], key=described["model"]["vocab"].get)[:size]
    special = {each["content"] for each in described["added_tokens"]}
    merges = [
        each if isinstance(each, str) else " ".join(each) for each in described["model"]["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges(merges[: max(1, size - 256)] if size < len(merges) else merges)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    )
