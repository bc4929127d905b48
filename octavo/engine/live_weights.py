"""Changes a running model's weights and LoRA adapters in place.

Recorded ops and CUDA graphs hold the addresses of the weights. So new weights are first *staged*:
loaded, checked, quantised and packed as at the start, but into host memory. Only then are they
copied over the old ones, which cannot fail. Any thread may stage while the engine runs.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octavo.engine.config import EngineConfig
from octavo.engine.startup.resolution import choose_ops
from octavo.errors import StartupError
from octavo.models.config import ModelConfig, read_config
from octavo.models.decoder import DecoderModel
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.quantizer import Quantizer
from octavo.models.loader.sharding import Shard
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tensors import FiniteTensors
from octavo.models.loader.weight_tensors import layout_of, map_tensors, tensors_of

StagedWeights = list[Any]  # as `Checkpoint.loaded`


class LiveWeights:
    """The weights of a native model. Staging raises a `StartupError` if new ones do not fit."""

    def __init__(self, config: EngineConfig, model: DecoderModel, checkpoint: Checkpoint) -> None:
        self._config, self._model, self._dtype = config, model, checkpoint.dtype
        self._weights, self.adapters = checkpoint.loaded, checkpoint.adapters

    def stage_folder(self, source: ModelSource) -> StagedWeights:
        """Stages a checkpoint of the same architecture."""
        config, own = self._config, self._model.config
        described = read_config(source.folder(), config.hf_overrides, config.max_model_len)
        for field in dataclasses.fields(own):
            if repr(getattr(described, field.name)) != repr(getattr(own, field.name)):
                raise StartupError(
                    f"{source.model} is another model: its config.json differs in {field.name}"
                )
        return self._stage(described, FiniteTensors(source.weight_files()))

    def stage_tensors(self, tensors: Mapping[str, Tensor]) -> StagedWeights:
        """Stages all of the model's tensors, unquantised, under their names in transformers."""
        described = dataclasses.replace(self._model.config, stored=None)
        return self._stage(described, FiniteTensors([], in_memory=tensors))

    def stage_adapter(self, name: str, source: ModelSource) -> list[Tensor]:
        """Stages an adapter, for `adapters.write`."""
        pack = self._checkpoint(self._model.config, FiniteTensors([])).pack_adapters
        return self.adapters.stage(name, source, pack)

    def snapshot(self) -> StagedWeights:
        """Returns the present weights in host memory, as if they had been staged."""
        return [map_tensors(weight, Tensor.cpu) for weight in self._weights]

    def write(self, staged: StagedWeights) -> None:
        """Copies staged weights in. Call it while the engine is idle, and reset its prefix cache.

        A draft layer that they lack stays as it is, since it cannot change an answer.
        """
        for weight, new in zip(self._weights, staged, strict=False):
            for tensor, values in zip(tensors_of(weight), tensors_of(new), strict=True):
                tensor.copy_(values)
        torch.get_device_module(self._model.ops.device).synchronize()

    def _stage(self, described: ModelConfig, tensors: FiniteTensors) -> StagedWeights:
        checkpoint = self._checkpoint(described, tensors)
        DecoderModel(described, checkpoint, checkpoint.ops, Shard(), bool(self._model.mtp))
        staged = checkpoint.loaded
        counts = self._model.num_main_weights, len(self._weights)
        pairs = zip(staged, self._weights, strict=False)
        if len(staged) not in counts or any(layout_of(a) != layout_of(b) for a, b in pairs):
            raise StartupError(
                "the new weights need a restart: they differ from the old in their format, in "
                "whether the embedding is tied, or in a scale of a layer or of its KV cache"
            )
        return staged

    def _checkpoint(self, described: ModelConfig, tensors: FiniteTensors) -> Checkpoint:
        """Makes a loader with kernels of its own, since the engine's are for one thread."""
        ops, kind = choose_ops(self._config, graphs=False), self._config.quantization
        quantizer = None if kind == "none" else Quantizer(ops, kind, len(described.layers))
        return Checkpoint(
            tensors, described.stored, ops, self._dtype, quantizer, self.adapters, on_host=True
        )
