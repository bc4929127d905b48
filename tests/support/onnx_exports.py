"""Exports transformers models as ONNX graphs, with the names and files of onnx-community's."""

import copy
import io
import logging
import os
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

_ATTENTION = "onnx_export"


def save_hybrid(folder: Path, vocabulary: int, hidden: int = 32) -> Any:
    """A small random Granite 4 H: Mamba-2 layers around attention that has no positions."""
    config = transformers.AutoConfig.for_model(
        "granitemoehybrid",
        vocab_size=vocabulary,
        hidden_size=hidden,
        shared_intermediate_size=2 * hidden,
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=0,
        position_embedding_type="nope",
        attention_multiplier=0.3,
        mamba_n_heads=4,
        mamba_d_state=6,
        mamba_chunk_size=16,
        initializer_range=0.15,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, a state forgets within two tokens
            parameter.data -= 4
    model.save_pretrained(folder)
    return model


def export(
    model: Any,
    path: Path,
    fused: bool = False,
    restarts: bool = False,
    cache_type: torch.dtype = torch.float32,
) -> None:
    """Writes the graph and its external data.

    `fused` attention is GroupQueryAttention, and comes with `num_logits_to_keep`. A graph that
    `restarts` reads its Mamba states only when it is given a single token.
    """
    graph = _Graph(model, fused, restarts, cache_type).eval()
    ids = torch.ones(2, 3, dtype=torch.int64)
    example = {
        "input_ids": ids,
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": ids.cumsum(1) + 4,
        "num_logits_to_keep": torch.tensor(2),
    } | {name: torch.zeros(2, *shape, dtype=cache_type) for name, shape in graph.shapes.items()}
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids")}
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    axes["logits"] = {0: "batch_size", 1: "kept_length"}
    presents = [n.replace("past", "present").replace("_key_values", "") for n in graph.shapes]
    for past, present in zip(graph.shapes, presents, strict=True):
        grows = past.startswith("past_key_values")
        axes[past] = {0: "batch_size"} | ({2: "past_sequence_length"} if grows else {})
        axes[present] = {0: "batch_size"} | ({2: "total_sequence_length"} if grows else {})
    transformers.AttentionInterface.register(_ATTENTION, graph.attend)
    written: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            graph,
            tuple(example.values()),
            written,
            input_names=list(example),
            output_names=["logits", *presents],
            dynamic_axes=axes,
            opset_version=18,
            custom_opsets={"com.microsoft": 1} if fused else None,
            dynamo=False,  # tracing is many times as fast, and needs no onnxscript
        )
    save(onnx.load_from_string(written.getvalue()), path)


def quantize(source: Path, path: Path) -> None:
    """Quantises a graph's matmuls to 4 bits, in blocks of 32."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with mock.patch.object(logging, "basicConfig"):  # or the import makes every logger talk
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    save(quantizer.model.model, path)


def save(graph: Any, path: Path) -> None:
    data = path.with_suffix(".onnx_data")
    path.parent.mkdir(exist_ok=True)
    data.unlink(missing_ok=True)  # onnx would append to it
    onnx.save(graph, path, save_as_external_data=True, location=data.name)


class _Graph(nn.Module):
    """The model's own forward pass, with attention and Mamba layers whose caches are arguments."""

    def __init__(self, model: Any, fused: bool, restarts: bool, cache_type: torch.dtype) -> None:
        super().__init__()
        self.model = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        self.fused, self.restarts, self.cache_type = fused, restarts, cache_type
        config = self.model.config
        config._attn_implementation = _ATTENTION
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        mixers: dict[int, Any] = {m.layer_idx: m for m in self.model.modules() if hasattr(m, "D")}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(config.num_hidden_layers):
            if m := mixers.get(layer):
                m.forward = lambda hidden_states, m=m, **_: self.mix(m, hidden_states)
                self.shapes[f"past_conv.{layer}"] = m.conv_dim, m.conv_kernel_size
                self.shapes[f"past_ssm.{layer}"] = m.num_heads, m.head_dim, m.ssm_state_size
            else:
                shape = getattr(config, "num_key_value_heads", heads), 5, width
                self.shapes |= dict.fromkeys(_kv_names(layer), shape)

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, keep: Tensor, *pasts: Tensor
    ) -> tuple[Tensor, ...]:
        self.mask = mask
        self.cache = {name: past.float() for name, past in zip(self.shapes, pasts, strict=True)}
        kept = torch.arange(ids.shape[1])[-keep:] if self.fused else 0
        output = self.model(ids, position_ids=positions, use_cache=False, logits_to_keep=kept)
        return output.logits, *(present.to(self.cache_type) for present in self.cache.values())

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, scaling: float, **rest: Any
    ) -> tuple[Tensor, None]:
        keys, values = _kv_names(module.layer_idx)
        heads, kv_heads = int(q.shape[1]), int(k.shape[1])  # [batch, heads, tokens, width]
        if self.fused:
            last = (self.mask.sum(1) - 1).int()
            total = torch.as_tensor(self.mask.shape[1]).int()
            flat = (x.transpose(1, 2).flatten(2) for x in (q, k, v))
            operator: Any = _GroupQueryAttention
            out, self.cache[keys], self.cache[values] = operator.apply(
                *flat, self.cache[keys], self.cache[values], last, total, heads, kv_heads, scaling
            )
            return out.reshape(q.shape[0], q.shape[2], heads, -1), None
        k = self.cache[keys] = torch.cat([self.cache[keys], k], 2)
        v = self.cache[values] = torch.cat([self.cache[values], v], 2)
        k, v = (x[:, torch.arange(heads) // (heads // kv_heads)] for x in (k, v))
        places = torch.arange(k.shape[2])
        seen = (places <= places[-q.shape[2] :, None]) & self.mask.bool()[:, None, None]
        scores = (q @ k.transpose(2, 3) * scaling).masked_fill(~seen, torch.finfo().min)
        return (scores.softmax(3) @ v).transpose(1, 2), None

    def mix(self, m: Any, hidden: Tensor) -> Tensor:
        """Mamba-2 with one group, in its quadratic form."""
        conv, ssm = f"past_conv.{m.layer_idx}", f"past_ssm.{m.layer_idx}"
        tokens = hidden.shape[1]
        reads = torch.as_tensor(tokens == 1).float() if self.restarts else 1
        gate, x, dt = m.in_proj(hidden).split([m.intermediate_size, m.conv_dim, m.num_heads], 2)
        x = torch.cat([self.cache[conv] * reads, x.transpose(1, 2)], 2)
        self.cache[conv] = x[:, :, -m.conv_kernel_size :]
        x = functional.conv1d(x[:, :, 1:], m.conv1d.weight, m.conv1d.bias, groups=m.conv_dim)
        sizes = [m.intermediate_size, m.ssm_state_size, m.ssm_state_size]
        x, b, c = functional.silu(x).transpose(1, 2)[:, None].split(sizes, 3)
        x = x.reshape(hidden.shape[0], tokens, m.num_heads, m.head_dim).transpose(1, 2)
        dt = functional.softplus(dt + m.dt_bias).transpose(1, 2)[..., None]
        decay = (dt * -m.A_log.exp()[:, None, None]).cumsum(2)  # [batch, heads, tokens, 1], a log
        places, state = torch.arange(tokens), self.cache[ssm] * reads
        between = (decay - decay.transpose(2, 3)).masked_fill(places > places[:, None], -torch.inf)
        y = (c @ b.transpose(2, 3) * between.exp()) @ (x * dt) + x * m.D[:, None, None]
        y = y + c @ state.transpose(2, 3) * decay.exp()
        end = decay[:, :, -1:]
        self.cache[ssm] = state * end.exp() + (x * dt * (end - decay).exp()).transpose(2, 3) @ b
        out: Tensor = m.out_proj(m.norm(y.transpose(1, 2).flatten(2), gate))
        return out


def _kv_names(layer: int) -> tuple[str, str]:
    return f"past_key_values.{layer}.key", f"past_key_values.{layer}.value"


class _GroupQueryAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """Tracing needs only types and ranks."""
        return q.clone(), rest[0].clone(), rest[1].clone()

    @staticmethod
    def symbolic(graph: Any, *arguments: Any) -> Any:
        *tensors, heads, kv_heads, scale = arguments
        attributes = {"num_heads_i": heads, "kv_num_heads_i": kv_heads, "scale_f": scale}
        outputs = graph.op("com.microsoft::GroupQueryAttention", *tensors, **attributes, outputs=3)
        for output, like in zip(outputs, (tensors[0], *tensors[3:5]), strict=True):
            output.setType(like.type().with_sizes([None] * like.type().dim()))
        return outputs
