"""The Llama family as one decoder: Llama, Mistral, Qwen and SmolLM, dense or with experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.checkpoint import Checkpoint
from octavo.models.config import ModelConfig
from octavo.models.mlp import Mixture, Mlp, MlpBuffers
from octavo.models.shards import Shard, Span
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
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, index: int, shard: Shard
    ) -> None:
        name, hidden = f"model.layers.{index}", Span.whole(config.hidden_size)
        queries, keys = (heads.times(config.head_dim) for heads in shard.heads(config))
        attention = f"{name}.self_attn"
        self.cache_scales = checkpoint.cache_scales(attention)
        self.attention_norm = checkpoint.vector(f"{name}.input_layernorm", hidden.size)
        self.head_norms = None
        if config.family.head_norms:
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
        self.mlp_norm = checkpoint.vector(f"{name}.post_attention_layernorm", hidden.size)
        self.mlp: Mlp | Mixture
        if config.experts and config.layers[index].sparse:
            self.mlp = Mixture(checkpoint, name, hidden, config.experts, shard)
        else:
            inner = shard.inner(config.intermediate_size)
            self.mlp = Mlp(checkpoint, f"{name}.mlp", hidden, inner, config.mlp_bias)


class Llama:
    """One rank's part of the model. Its `config` has that part's sizes."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops[Any, Any], shard: Shard
    ) -> None:
        self.config, self.ops, self.vocabulary = shard.narrow(config), ops, config.vocab_size
        self.operand = (
            Kind.OPERAND if checkpoint.quantize else Kind.NARROW
        )  # a linear layer's input
        table = shard.of(config.vocab_size), config.hidden_size
        embedding, head = "model.embed_tokens", "lm_head"
        if config.tied_embeddings:
            embedding, head = checkpoint.tie(embedding, head, config.vocab_size, config.hidden_size)
        self.embedding = checkpoint.table(embedding, *table)
        self.layers = [Layer(config, checkpoint, i, shard) for i in range(len(config.layers))]
        self.norm = checkpoint.vector("model.norm", config.hidden_size)
        self.head = self.embedding if head == embedding else checkpoint.table(head, *table)
        self.frequencies = ops.vector(torch.tensor(config.layers[0].rope.frequencies))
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

    def __init__(
        self,
        model: Llama,
        inputs: Inputs,
        caches: list[Any],
        logits: Rows,
        add_up: Callable[[Tensor], None] | None,
    ) -> None:
        self.model, self.inputs, self.caches, self.logits = model, inputs, caches, logits
        self._add_up = add_up
        self.every = Activations(model, len(inputs.ids), inputs.rows)
        self.sampled = Activations(model, len(inputs.sampled_rows), inputs.sampled)
        self.angles = model.ops.rows(len(inputs.ids), model.config.head_dim, inputs.rows)
        self.qkv = model.ops.rows(len(inputs.ids), model.config.qkv_width, inputs.rows, Kind.NARROW)

    def __call__(self) -> None:
        model, ops, config, batch = self.model, self.model.ops, self.model.config, self.inputs.batch
        x, eps = self.every, config.eps
        ops.embed(x.residual, model.embedding, self.inputs.ids, self.inputs.drawn)
        self._across_ranks(x.residual)
        ops.angles(self.angles, batch.positions, model.frequencies, config.layers[0].rope.amplitude)
        pending = None  # the last block's output, which the next norm adds to the residual
        for layer, kind, cache in zip(model.layers, config.layers, self.caches, strict=True):
            ops.norm(x.normed, x.residual, pending, layer.attention_norm, eps)
            ops.linear(self.qkv, x.normed, layer.qkv)
            angles = self.angles if kind.rope else None
            ops.rotary(self.qkv, angles, layer.head_norms, eps, cache, batch)
            ops.attention(x.attended, self.qkv, cache, batch, kind.window)
            if layer is model.layers[-1]:  # the other rows have given their last keys and values
                ops.gather(self.sampled.attended, x.attended, self.inputs.sampled_rows)
                ops.gather(self.sampled.residual, x.residual, self.inputs.sampled_rows)
                x = self.sampled
            ops.linear(x.delta, x.attended, layer.output)
            self._across_ranks(x.delta)

            ops.norm(x.normed, x.residual, x.delta, layer.mlp_norm, eps)
            layer.mlp(ops, x.delta, x.normed, x.mlp)
            self._across_ranks(x.delta)
            pending = x.delta
        ops.norm(x.normed, x.residual, pending, model.norm, eps)
        ops.linear(self.logits, x.normed, model.head)

    def _across_ranks(self, partial_sums: Rows) -> None:
        if self._add_up:
            self.model.ops.edit(partial_sums, self._add_up)
