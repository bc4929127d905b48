"""The decoder-only transformer that runs every native family.

It holds what all families share: the embedding, the stack of layers, the final RMSNorm and the
output layer. What a layer computes is up to the family: `families/llama.py` has the usual one.
"""

import functools
from dataclasses import replace
from typing import Any

import torch

from octavo.models.config import ModelConfig
from octavo.models.families.llama import Llama
from octavo.models.forward_context import AllReduce, ForwardContext, Inputs, Layer, Passes
from octavo.models.kv_cache_spec import KVCacheSpec
from octavo.models.layers.layer_loader import LayerLoader
from octavo.models.layers.rope import Rope
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.sharding import Shard
from octavo.models.mtp import MtpLayer
from octavo.models.registry import load_family
from octavo.models.vision.family import SpanConfig
from octavo_kernels.ops import Matrix, Ops, Precision, Rows


class DecoderModel:
    """One tensor-parallel rank's part of a model. Its `config` has that part's sizes."""

    spans: SpanConfig | None = None  # set it before `bind`, to take embedding spans

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Ops[Any, Any],
        shard: Shard,
        with_mtp: bool = False,
    ) -> None:
        """Loads the weights. `with_mtp` also loads the draft layer, if the checkpoint has one."""
        family: Llama = load_family(config.model_type)
        self.config, self.ops, self.vocab_size = shard.narrow(config), ops, config.vocab_size
        self.logits_width, self.adapters = self.config.vocab_size, checkpoint.adapters.slots
        names, centered = family.model_names, family.zero_centered_norms
        body, head = checkpoint.text_names(names)
        embedding = f"{body}.{names.embedding}"
        table = (shard.of(config.vocab_size), config.hidden_size)
        if config.tied_embeddings:
            embedding, head = checkpoint.tie(embedding, head, config.vocab_size, config.hidden_size)
        self.embedding = checkpoint.table(embedding, *table)

        self.cache_specs: list[KVCacheSpec] = []
        last_attention = next(layer for layer in reversed(config.layers) if layer.heads)
        loader = LayerLoader(
            checkpoint, shard, config, last_attention, body, centered, self.cache_specs
        )
        self.input_layer = family.load_input_layer(loader)
        self.layers: list[Layer] = [
            family.load_layer(replace(loader, layer=layer, index=i, prefix=f"{body}.layers.{i}"))
            for i, layer in enumerate(config.layers)
        ]
        self._last_mixer = max(i for i, c in enumerate(config.layers) if c.heads or c.recurrent)
        self.norm = checkpoint.norm(f"{body}.{names.norm}", config.hidden_size, centered)
        self.head = self.embedding if head == embedding else checkpoint.table(head, *table)
        self.mtp, self.num_main_weights = None, len(checkpoint.loaded)  # the draft layer's follow
        if mtp_names := family.mtp_names_of(config):
            checkpoint.skip(mtp_names.layer)
            if with_mtp and f"{mtp_names.projection}.weight" in checkpoint.tensors:
                self.mtp = MtpLayer(family, loader, mtp_names)

        ropes = dict.fromkeys(layer.rope for layer in config.layers if layer.rope)
        self.frequencies = {rope: ops.vector(torch.tensor(rope.frequencies)) for rope in ropes}
        if self.adapters:
            self.one_hot = ops.weight([Matrix(torch.eye(1 + len(self.adapters)).bfloat16())])
        self._operand = checkpoint.operand
        checkpoint.finish()

    @property
    def span_width(self) -> int:
        return self.config.hidden_size * (1 + self.spans.deepstack_layers) if self.spans else 0

    def forward(self, ctx: ForwardContext, logits: Rows) -> None:
        """Computes the logits of a step's sampled rows. It calls only ops, to be recorded."""
        ops, inputs, hidden = self.ops, ctx.inputs, self.config.hidden_size
        self._embed(ctx)
        if self.spans:
            ops.edit(ctx.residual, functools.partial(inputs.insert_spans, hidden))
        if self.adapters:
            ops.embed(ctx.adapter_one_hot, self.one_hot, inputs.adapters, inputs.last_tokens)
            ctx.route_adapters()
        if self.input_layer:
            self.input_layer(ctx)

        deepstack = self.spans.deepstack_layers if self.spans else 0
        keeps_rows = bool(self.mtp) or self._last_mixer < deepstack
        for index, layer in enumerate(self.layers):
            ctx.may_drop_rows = index == self._last_mixer and not keeps_rows
            layer(ctx)
            if index < deepstack:
                ops.edit(ctx.residual, functools.partial(inputs.add_spans, 1 + index, hidden))

        x = ctx.normed_residual(self.norm)
        if self.mtp:  # it reads the hidden states of all rows
            ops.copy(self._hidden(ctx).whole(), x.whole())
        ctx.may_drop_rows = keeps_rows
        self._project(ctx.drop_unsampled(x), logits)

    def write_draft_cache(self, ctx: ForwardContext) -> None:
        """Caches the last step's tokens for the draft layer. `ids` has the token after each."""
        assert self.mtp
        self._embed(ctx)
        self.mtp.write_cache(ctx, self._hidden(ctx))

    def draft(self, ctx: ForwardContext, logits: Rows) -> None:
        """Computes the draft layer's logits, and leaves its hidden states for its next pass."""
        assert self.mtp
        self._embed(ctx)
        hidden, chosen = self._hidden(ctx), ctx.buffer("chosen_hidden", self.config.hidden_size)
        self.ops.gather(chosen, hidden, ctx.inputs.hidden_rows)
        ctx.may_drop_rows = True
        x = self.mtp(ctx, chosen)
        self.ops.copy(replace(hidden, count=x.count).whole(), x.whole())
        self._project(x, logits)

    def bind(
        self,
        inputs: Inputs,
        caches: dict[KVCacheSpec, Any],
        logits: Rows,
        all_reduce: AllReduce | None,
    ) -> Passes:
        """Records the passes on these buffers. `caches` has the memory of each of `cache_specs`."""
        ops, adapters = self.ops, len(self.adapters)
        ctx = ForwardContext(self.config, ops, inputs, caches, self._operand, adapters, all_reduce)
        forward = ops.record(lambda: self.forward(ctx, logits), len(inputs.ids))
        if not self.mtp:
            return Passes(forward)
        return Passes(
            forward,
            ops.record(lambda: self.write_draft_cache(ctx), len(inputs.ids)),
            ops.record(lambda: self.draft(ctx, logits), len(inputs.sampled_rows)),
        )

    def _embed(self, ctx: ForwardContext) -> None:
        """Begins a pass: puts the embeddings in the residual stream, and makes RoPE's tables."""
        ops, inputs, scale = self.ops, ctx.inputs, self.config.scales.embedding
        ctx.reset()
        ops.embed(ctx.residual, self.embedding, inputs.ids, inputs.last_tokens)  # [tokens, hidden]
        ctx.all_reduce(ctx.residual)  # each rank has a part of the vocabulary
        if scale != 1:
            ops.scale(ctx.residual, scale)
        for rope, frequencies in self.frequencies.items():
            if self.spans and self.spans.mrope_sections:
                self._multimodal_angles(ctx, rope, self.spans.mrope_sections)
            else:
                positions = inputs.batch.positions
                ops.rope_cos_sin(ctx.angles(rope), positions, frequencies, rope.amplitude)

    def _multimodal_angles(
        self, ctx: ForwardContext, rope: Rope, sections: tuple[int, int]
    ) -> None:
        """Makes the table of interleaved M-RoPE, in which a token has three positions.

        The frequencies take turns among those: time, row, column, time, and so on. Once the rows
        and the columns have had their `sections`, the rest go to time.
        """
        ops, angles, half = self.ops, ctx.angles(rope), len(rope.frequencies)
        time, *others = ctx.inputs.rope_positions.view(3, -1)
        ops.rope_cos_sin(angles, time, self.frequencies[rope], rope.amplitude)
        table = ctx.buffer("axis_angles", angles.width, Precision.FULL)
        for axis, (positions, section) in enumerate(zip(others, sections, strict=True), 1):
            if count := len(range(axis, min(3 * section, half), 3)):
                ops.rope_cos_sin(table, positions, self.frequencies[rope], rope.amplitude)
                for start in axis, half + axis:  # the cosines, and the sines
                    ops.copy(angles.columns(start, 1, count, 3), table.columns(start, 1, count, 3))

    def _hidden(self, ctx: ForwardContext) -> Rows:
        """The final hidden states that one pass leaves for the draft layer's next."""
        return ctx.buffer("hidden", self.config.hidden_size)

    def _project(self, x: Rows, logits: Rows) -> None:
        scales = self.config.scales
        self.ops.linear(logits, x, self.head)  # [sampled, vocabulary]
        if scales.logits != 1 or scales.logit_cap:
            self.ops.scale(logits, scales.logits, scales.logit_cap)
