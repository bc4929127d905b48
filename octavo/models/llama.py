"""The Llama family as one decoder: Llama, Mistral, Qwen and SmolLM, dense or with experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.checkpoint import Checkpoint
from octavo.models.config import ModelConfig
from octavo.models.mlp import Mixture, Mlp, MlpBuffers
from octavo_kernels.ops import Batch, Kind, Ops, Rows


@dataclass(frozen=True)
class Inputs:
    """One step's input, as int32 buffers."""

    rows: Tensor  # how many of `ids` are live
    ids: Tensor
    drawn: Tensor  # the last step's tokens, which negative ids stand for
    batch: Batch
    sampled: Tensor  # how many of `sampled_rows` are live
    sampled_rows: Tensor  # the rows that need logits


class Layer:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, index: int) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attention = f"{name}.self_attn"
        self.cache_scales = checkpoint.cache_scales(attention)
        self.attention_norm = checkpoint.vector(f"{name}.input_layernorm", hidden)
        self.head_norms = None
        if config.head_norms:
            self.head_norms = (
                checkpoint.vector(f"{attention}.q_norm", config.head_dim),
                checkpoint.vector(f"{attention}.k_norm", config.head_dim),
            )
        self.qkv = checkpoint.linear(
            {
                f"{attention}.q_proj": queries,
                f"{attention}.k_proj": keys,
                f"{attention}.v_proj": keys,
            },
            hidden,
            config.qkv_bias,
        )
        self.output = checkpoint.linear(
            {f"{attention}.o_proj": hidden}, queries, config.output_bias
        )
        self.mlp_norm = checkpoint.vector(f"{name}.post_attention_layernorm", hidden)
        self.mlp: Mlp | Mixture
        if config.experts and config.layers[index].sparse:
            self.mlp = Mixture(checkpoint, name, hidden, config.experts)
        else:
            inner = config.intermediate_size
            self.mlp = Mlp(checkpoint, f"{name}.mlp", hidden, inner, config.mlp_bias)


class Llama:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops[Any, Any]) -> None:
        self.config, self.ops = config, ops
        self.operand = (
            Kind.OPERAND if checkpoint.quantize else Kind.NARROW
        )  # a linear layer's input
        table = config.vocab_size, config.hidden_size
        embedding, head = "model.embed_tokens", "lm_head"
        if config.tied_embeddings:
            embedding, head = checkpoint.tie(embedding, head, *table)
        self.embedding = checkpoint.table(embedding, *table)
        self.layers = [Layer(config, checkpoint, index) for index in range(len(config.layers))]
        self.norm = checkpoint.vector("model.norm", config.hidden_size)
        self.head = self.embedding if head == embedding else checkpoint.table(head, *table)
        self.frequencies = ops.vector(torch.tensor(config.rope.frequencies))
        checkpoint.finish()


class Activations:
    def __init__(self, model: Llama, capacity: int, count: Tensor) -> None:
        config, rows = model.config, model.ops.rows
        self.residual = rows(capacity, config.hidden_size, count)
        self.normed = rows(capacity, config.hidden_size, count, model.operand)
        self.delta = rows(capacity, config.hidden_size, count, Kind.NARROW)
        self.attended = rows(capacity, config.heads * config.head_dim, count, model.operand)
        self.mlp = MlpBuffers(config, model.ops, model.operand, capacity, count)


class Forward:
    """The forward pass over buffers that are sized once. Calling it calls only ops."""

    def __init__(self, model: Llama, inputs: Inputs, caches: list[Any], logits: Rows) -> None:
        self.model, self.inputs, self.caches, self.logits = model, inputs, caches, logits
        self.every = Activations(model, len(inputs.ids), inputs.rows)
        self.sampled = Activations(model, len(inputs.sampled_rows), inputs.sampled)
        self.angles = model.ops.rows(len(inputs.ids), model.config.head_dim, inputs.rows)
        self.qkv = model.ops.rows(len(inputs.ids), model.config.qkv_width, inputs.rows, Kind.NARROW)

    def __call__(self) -> None:
        model, ops, config, batch = self.model, self.model.ops, self.model.config, self.inputs.batch
        x, eps = self.every, config.eps
        ops.embed(x.residual, model.embedding, self.inputs.ids, self.inputs.drawn)
        ops.angles(self.angles, batch.positions, model.frequencies, config.rope.amplitude)
        pending = None  # the last block's output, which the next norm adds to the residual
        for layer, kind, cache in zip(model.layers, config.layers, self.caches, strict=True):
            ops.norm(x.normed, x.residual, pending, layer.attention_norm, eps)
            ops.linear(self.qkv, x.normed, layer.qkv)
            angles = self.angles if kind.rotary else None
            ops.rotary(self.qkv, angles, layer.head_norms, eps, cache, batch)
            ops.attention(x.attended, self.qkv, cache, batch, kind.window)
            if layer is model.layers[-1]:  # the other rows have given their last keys and values
                ops.gather(self.sampled.attended, x.attended, self.inputs.sampled_rows)
                ops.gather(self.sampled.residual, x.residual, self.inputs.sampled_rows)
                x = self.sampled
            ops.linear(x.delta, x.attended, layer.output)

            ops.norm(x.normed, x.residual, x.delta, layer.mlp_norm, eps)
            layer.mlp(ops, x.delta, x.normed, x.mlp)
            pending = x.delta
        ops.norm(x.normed, x.residual, pending, model.norm, eps)
        ops.linear(self.logits, x.normed, model.head)
