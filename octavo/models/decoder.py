"""The Llama family and its relatives as one decoder. families.py lists them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.config import ModelConfig
from octavo.models.layers.linear import Adapting
from octavo.models.layers.mixers import Attention, Mamba, MixerBuffers
from octavo.models.layers.mlp import Mlp, MlpBuffers, MoE
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.sharding import Shard, Span
from octavo_kernels.ops import Batch, Gate, Kind, Matrix, Ops, Rows


@dataclass(frozen=True)
class Inputs:
    """One step's input, as int32 buffers."""

    rows: Tensor  # how many of `ids` are live
    ids: Tensor
    adapters: Tensor  # of each row: 0 for none, else 1 + its place among the model's
    drawn: Tensor  # the last step's tokens, which negative ids stand for
    batch: Batch
    sampled: Tensor  # how many of `sampled_rows` are live
    sampled_rows: Tensor  # the rows that need logits


class Layer:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, body: str, index: int, shard: Shard
    ) -> None:
        name, kind = f"{body}.layers.{index}", config.layers[index]
        hidden, family = Span.whole(config.hidden_size), config.family

        def norm(place: str) -> Tensor:
            return checkpoint.norm(f"{name}.{place}_layernorm", hidden.size, family.gemma)

        self.mixer_norm = norm("input")
        self.mlp_norm = norm("pre_feedforward" if family.gemma else "post_attention")
        self.mixed_norm = norm("post_attention") if family.gemma else None
        self.output_norm = norm("post_feedforward") if family.gemma else None
        self.mixer: Attention | Mamba
        if config.mamba and kind.recurrent:
            self.mixer = Mamba(config, config.mamba, checkpoint, name)
        else:
            self.mixer = Attention(config, kind, checkpoint, name, shard)
        self.mlp: Mlp | MoE
        if config.experts and kind.sparse:
            self.mlp = MoE(checkpoint, name, family.experts, hidden, config.experts, shard)
        else:
            inner = shard.inner(config.intermediate_size)
            gate = Gate.GELU if family.gemma else Gate.SILU
            self.mlp = Mlp(checkpoint, name, family.mlp, hidden, inner, config.mlp_bias, gate)


class DecoderModel:
    """One rank's part of the model. Its `config` has that part's sizes."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops[Any, Any], shard: Shard
    ) -> None:
        self.config, self.ops, self.vocabulary = shard.narrow(config), ops, config.vocab_size
        self.logits_width, self.adapters = self.config.vocab_size, checkpoint.adapters.names
        # A linear layer's input.
        self.operand = Kind.OPERAND if checkpoint.quantize else Kind.NARROW
        body, head = checkpoint.text_names(config.multimodal)
        embedding, table = f"{body}.embed_tokens", (shard.of(config.vocab_size), config.hidden_size)
        if config.tied_embeddings:
            embedding, head = checkpoint.tie(embedding, head, config.vocab_size, config.hidden_size)
        self.embedding = checkpoint.table(embedding, *table)
        self.layers = [Layer(config, checkpoint, body, i, shard) for i in range(len(config.layers))]
        self.norm = checkpoint.norm(f"{body}.norm", config.hidden_size, config.family.gemma)
        self.head = self.embedding if head == embedding else checkpoint.table(head, *table)
        self.frequencies = {r: ops.vector(torch.tensor(r.frequencies)) for r in config.ropes}
        if self.adapters:
            self.one_hot = ops.weight([Matrix(torch.eye(1 + len(self.adapters)).bfloat16())])
        checkpoint.finish()
        mixers = [layer.mixer for layer in self.layers]
        self.cache_scales = [m.cache_scales for m in mixers if isinstance(m, Attention)]
        self.recurrences = [m.recurrence for m in mixers if isinstance(m, Mamba)]

    def bind(
        self,
        inputs: Inputs,
        caches: list[Any],
        logits: Rows,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> Callable[[int], None]:
        """What runs a step of so many rows."""
        return self.ops.record(Forward(self, inputs, caches, logits, all_reduce), len(inputs.ids))


class Activations:
    def __init__(self, model: DecoderModel, capacity: int, count: Tensor) -> None:
        config, ops, rows = model.config, model.ops, model.ops.rows
        self.residual = rows(capacity, config.hidden_size, count)
        self.normed = rows(capacity, config.hidden_size, count, model.operand)
        self.delta = rows(capacity, config.hidden_size, count, Kind.NARROW)
        if config.family.gemma:
            self.normed_delta = rows(capacity, config.hidden_size, count, Kind.NARROW)
        widths = {layer.mixer.width for layer in model.layers}
        self.mixed = {width: rows(capacity, width, count, model.operand) for width in widths}
        self.mlp = MlpBuffers(config, ops, model.operand, capacity, count)
        adapters = len(model.adapters)
        self.adapting = Adapting(ops, adapters, capacity, count) if adapters else None


class Forward:
    """The forward pass over buffers that are sized once. Calling it calls only ops."""

    def __init__(
        self,
        model: DecoderModel,
        inputs: Inputs,
        caches: list[Any],
        logits: Rows,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> None:
        self.model, self.inputs, self.logits, self._all_reduce = model, inputs, logits, all_reduce
        sequences, paged = len(inputs.sampled_rows), iter(caches)
        self.memories = [
            model.ops.states(mixer.recurrence, sequences)
            if isinstance(mixer, Mamba)
            else next(paged)
            for mixer in (layer.mixer for layer in model.layers)
        ]
        self.every = Activations(model, len(inputs.ids), inputs.rows)
        self.sampled = Activations(model, sequences, inputs.sampled)
        self.mixing = MixerBuffers(model.config, model.ops, len(inputs.ids), inputs.rows)

    def __call__(self) -> None:
        model, ops, config, batch = self.model, self.model.ops, self.model.config, self.inputs.batch
        x, eps, scales = self.every, config.eps, config.scales
        self._begin()
        pending = None  # the last block's output, which the next norm adds to the residual
        for layer, memory in zip(model.layers, self.memories, strict=True):
            mixer, width = layer.mixer, layer.mixer.width
            ops.norm(x.normed, x.residual, pending, layer.mixer_norm, eps, scales.residual)
            mixer.mix(ops, x.mixed[width], x.normed, x.adapting, self.mixing, memory, batch)
            if layer is model.layers[-1]:  # the other rows have given their last keys and values
                ops.gather(self.sampled.mixed[width], x.mixed[width], self.inputs.sampled_rows)
                ops.gather(self.sampled.residual, x.residual, self.inputs.sampled_rows)
                x = self.sampled
            mixer.output(ops, x.delta, x.mixed[width], x.adapting)
            pending = self._block_output(x, layer.mixed_norm)

            ops.norm(x.normed, x.residual, pending, layer.mlp_norm, eps, scales.residual)
            layer.mlp(ops, x.delta, x.normed, x.adapting, x.mlp)
            pending = self._block_output(x, layer.output_norm)
        ops.norm(x.normed, x.residual, pending, model.norm, eps, scales.residual)
        ops.linear(self.logits, x.normed, model.head)
        if scales.logits != 1 or scales.logit_cap:
            ops.scale(self.logits, scales.logits, scales.logit_cap)

    def _begin(self) -> None:
        model, ops, inputs = self.model, self.model.ops, self.inputs
        ops.embed(self.every.residual, model.embedding, inputs.ids, inputs.drawn)
        self._across_ranks(self.every.residual)
        if (factor := model.config.scales.embedding) != 1:
            ops.scale(self.every.residual, factor)
        for rope, angles in self.mixing.angles.items():
            ops.angles(angles, inputs.batch.positions, model.frequencies[rope], rope.amplitude)
        if (every := self.every.adapting) and (sampled := self.sampled.adapting):
            ops.embed(every.choice, model.one_hot, inputs.adapters, inputs.drawn)
            ops.gather(sampled.choice, every.choice, inputs.sampled_rows)
            for adapting in every, sampled:
                ops.route(adapting.routing, adapting.choice, False)

    def _block_output(self, x: Activations, norm: Tensor | None) -> Rows:
        self._across_ranks(x.delta)
        if norm is None:
            return x.delta
        self.model.ops.norm(x.normed_delta, x.delta, None, norm, self.model.config.eps)
        return x.normed_delta

    def _across_ranks(self, partial_sums: Rows) -> None:
        if self._all_reduce:
            self.model.ops.edit(partial_sums, self._all_reduce)
