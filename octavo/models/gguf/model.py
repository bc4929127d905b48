"""Writes the config.json that a GGUF file's metadata stands for, in a folder with its tokenizer."""

import collections
import functools
import json
import math
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import octavo
from octavo.errors import StartupError, one_line
from octavo.models.gguf.header import Header, read_header
from octavo.models.gguf.tokenizer import end_tokens, tokenizer_files
from octavo.node_cache import NodeCache, identity_of, write_whole

Json = dict[str, Any]
_MAX_CONTEXT = 1 << 24


class _Keys:
    """The metadata keys of the file's architecture, by their names after its own."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, header.metadata["general.architecture"]
        self._largest = max((max(each.shape) for each in header.tensors.values()), default=0)

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None, most: int | None = None) -> int:
        """Returns a size. None may exceed every tensor's, so that a false one allocates nothing."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= (most or self._largest):
            raise ValueError(f"{self.architecture}.{key} is {value!r:.40}, which fits no tensor")
        return value

    def floats(self, tensor: str) -> list[float]:
        info = self.header.tensors[tensor]
        if info.type.name != "F32" or info.weights > self.size("embedding_length"):
            raise ValueError(f"{tensor} is not a short list of floats")
        with info.file.open("rb") as file:
            file.seek(info.start)
            return list(struct.unpack(f"<{info.weights}f", file.read(info.size)))


def _llama(keys: _Keys, config: Json) -> Json:
    if keys.get("expert_count"):
        raise ValueError("a llama with experts (Mixtral) is not supported")
    return {"attention_bias": "blk.0.attn_q.bias" in keys.header.tensors}


def _granite(keys: _Keys, config: Json) -> Json:
    return _llama(keys, config) | {
        "attention_multiplier": keys.get("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", 1.0),
        "residual_multiplier": keys.get("residual_scale", 1.0),
        "logits_scaling": keys.get("logit_scale", 1.0),
    }


def _qwen3_moe(keys: _Keys, config: Json) -> Json:
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_5(keys: _Keys, config: Json) -> Json:
    heads = keys.size("ssm.time_step_rank")
    layers = config["num_hidden_layers"] - keys.get("nextn_predict_layers", 0)
    is_recurrent = (f"blk.{index}.ssm_a" in keys.header.tensors for index in range(layers))
    return {
        "num_hidden_layers": layers,
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
    }


def _gemma(keys: _Keys, config: Json) -> Json:
    # The file does not hold the scale of the scores. The 27B models' differs, as llama.cpp knows.
    is_27b = (keys.architecture, config["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    own = {
        "query_pre_attn_scalar": width,
        "sliding_window": keys.get("attention.sliding_window"),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping"),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }
    if keys.architecture == "gemma3":
        own["rope_local_base_freq"] = keys.get("rope.freq_base_swa", 10_000.0)
    return own


def _phi3(keys: _Keys, config: Json) -> Json:
    return {"sliding_window": keys.get("attention.sliding_window") or None}


class Architecture(NamedTuple):
    """How one of GGUF's architectures maps to a family."""

    model_type: str
    own_keys: Callable[[_Keys, Json], Json] = lambda keys, config: {}
    interleaved_rope: bool = False  # whether a head's rows hold each rotating pair side by side
    norms_plus_one: bool = False  # whether its norms have had one added, which transformers' lack
    mlp_norm: str = "post_attention_layernorm"  # transformers' name for `ffn_norm`


_GEMMA_NORM = "pre_feedforward_layernorm"
ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma, norms_plus_one=True, mlp_norm=_GEMMA_NORM),
    "gemma3": Architecture("gemma3_text", _gemma, norms_plus_one=True, mlp_norm=_GEMMA_NORM),
    "granite": Architecture("granite", _granite, interleaved_rope=True),
    "llama": Architecture("llama", _llama, interleaved_rope=True),
    "olmo2": Architecture("olmo2"),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, norms_plus_one=True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", _llama, interleaved_rope=True),
}


def describe(header: Header) -> tuple[Architecture, Json]:
    """Returns the file's architecture, and the contents of its config.json."""
    keys, tensors = _Keys(header), header.tensors
    if keys.architecture not in ARCHITECTURES:
        raise ValueError(
            f"its architecture is {keys.architecture!r:.40}, and only these are read from GGUF: "
            + ", ".join(ARCHITECTURES)
        )
    architecture = ARCHITECTURES[keys.architecture]
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    config = {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count", most=len(tensors)),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length", most=_MAX_CONTEXT),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.get("rope.freq_base", 10_000.0),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": end_tokens(header.metadata),
    }
    if (rotating := keys.size("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = rotating / head_dim
    config |= _rope_scaling(keys, config["max_position_embeddings"]) | _quantization(header)
    return architecture, config | architecture.own_keys(keys, config)


def _rope_scaling(keys: _Keys, context: int) -> Json:
    tensors, kind = keys.header.tensors, keys.get("rope.scaling.type", "none")
    trained = keys.size("rope.scaling.original_context_length", context, _MAX_CONTEXT)
    rope: Json = {"original_max_position_embeddings": trained}
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, as a divisor for each frequency
        factors = keys.floats("rope_freqs.weight")
        rope = {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        rope |= {"attention_factor": 1.0, "original_max_position_embeddings": context}
    elif "rope_factors_long.weight" in tensors:
        rope |= {f"{n}_factor": keys.floats(f"rope_factors_{n}.weight") for n in ("short", "long")}
        rope |= {
            "rope_type": "longrope",
            "attention_factor": keys.get("rope.scaling.attn_factor", 1),
        }
    elif kind == "none":
        return {}
    else:
        rope |= {"rope_type": kind, "factor": keys.get("rope.scaling.factor", 1.0)}
        betas = {name: keys.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
        rope |= {name: value for name, value in betas.items() if value}
    return {"rope_scaling": rope}


def _quantization(header: Header) -> Json:
    """A file with no quantised tensor gets no entry, and so is quantised at load like any other."""
    weights: collections.Counter[str] = collections.Counter()
    for each in header.tensors.values():
        weights[each.type.name] += each.weights if each.type.block_weights > 1 else 0
    if not weights.total():
        return {}
    tensors = header.tensors.values()
    bits = 8 * sum(each.size for each in tensors) / sum(each.weights for each in tensors)
    stored = {"weight_type": weights.most_common(1)[0][0].lower(), "bits": round(bits, 2)}
    return {"quantization_config": {"quant_method": "gguf"} | stored}


def model_folder(files: list[Path]) -> Path:
    """Returns a folder with the model's config and tokenizer, in the node's cache if it can be.

    Each is written once for a file. config.json comes last, and so shows that all are there.
    """
    key = identity_of(files), octavo.__version__
    folder = NodeCache(math.inf).entry("gguf", key, 0) or Path(_temporary_folder(repr(key)).name)
    if not all((folder / name).is_file() for name in ("config.json", "tokenizer.json")):
        header = read_header(files)
        try:
            config = describe(header)[1]
            contents = tokenizer_files(header.metadata) | {"config.json": json.dumps(config)}
        except KeyError as error:
            raise StartupError(f"cannot use {files[0]}: it lacks {error}") from error
        except Exception as error:  # from malformed metadata; `tokenizers` raises plain Exception
            raise StartupError(f"cannot use {files[0]}: {one_line(error)[:400]}") from error
        for name, text in contents.items():
            write_whole(folder / name, text.encode())
    return folder


@functools.cache
def _temporary_folder(key: str) -> tempfile.TemporaryDirectory[str]:
    """Returns one folder for each key. Being cached, it lasts until the process exits."""
    return tempfile.TemporaryDirectory(prefix="octavo-gguf-")
