"""What embedding models and rerankers share: loading through transformers, and padded batches."""

import abc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from octavo.errors import InternalError, RequestError, one_line
from octavo.models.loader.source import ModelSource
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob, group_by_length

logger = logging.getLogger(__name__)

_MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}  # in one forward pass, with padding


class PoolingModel(abc.ABC):
    """A model that gives a vector for each input. A reranker's vector is its one logit."""

    tokenize: Callable[[TokenizeJob], list[EmbedInput] | RequestError]

    def __init__(self, device: str, dimensions: int, unit_length: bool = False) -> None:
        self._device, self._dimensions, self._unit_length = device, dimensions, unit_length

    def embed(self, jobs: list[EmbedJob]) -> list[list[bytes] | RequestError]:
        """Returns each job's vectors as little-endian float32, or its error.

        The jobs share forward passes.
        """
        inputs = [each for job in jobs for each in job.inputs]
        vectors = torch.empty(len(inputs), self._dimensions)
        try:
            for group in group_by_length(inputs, _MAX_BATCH_TOKENS[self._device]):
                vectors[group] = self._forward([inputs[index] for index in group])
        except Exception as error:
            if len(jobs) == 1:
                logger.exception("the model failed")
                return [InternalError(f"The model failed: {one_line(error)[:500]}")]
        else:
            each = vectors.split([len(job.inputs) for job in jobs])
            return [self._pack(rows, job.dimensions) for rows, job in zip(each, jobs, strict=True)]
        # Any job may be the cause, and only its request should fail: retry each one alone.
        return [self.embed([job])[0] for job in jobs]

    @abc.abstractmethod
    def _forward(self, inputs: list[EmbedInput]) -> Tensor:
        """Runs one batch. Returns [inputs, dimensions], on the host."""

    def _padded(self, inputs: list[EmbedInput], pad: int) -> dict[str, Tensor]:
        """Returns transformers' arguments for a batch, padded on the right."""
        longest = max(len(each.ids) for each in inputs)

        def padded(rows: list[list[int]], value: int = 0) -> Tensor:
            filled = [row + [value] * (longest - len(row)) for row in rows]
            return torch.tensor(filled, device=self._device)

        arguments = {"input_ids": padded([each.ids for each in inputs], pad)}
        arguments["attention_mask"] = padded([[1] * len(each.ids) for each in inputs])
        if types := [each.type_ids for each in inputs if each.type_ids]:
            arguments["token_type_ids"] = padded(types)
        return arguments

    def _pack(self, vectors: Tensor, dimensions: int | None) -> list[bytes] | RequestError:
        """Cuts vectors to `dimensions` and returns their bytes. Unit vectors are renormalised."""
        if dimensions and dimensions < vectors.shape[1]:
            vectors = vectors[:, :dimensions]
            vectors = normalize(vectors) if self._unit_length else vectors
        if not vectors.isfinite().all():
            return InternalError("The model failed: a result is not finite.")
        return [row.tobytes() for row in vectors.numpy().astype("<f4")]


def load_pretrained(
    loader: Any, folder: Path, source: ModelSource, device: str, unused: str | None = None
) -> Any:
    """Loads a model with an Auto class. Only weights whose names begin with `unused` may lack."""
    trusted = source.trust_remote_code
    hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    hf_config.use_cache = False
    model, report = loader.from_pretrained(
        folder,
        config=hf_config,
        dtype="auto" if device == "cuda" else torch.float32,
        trust_remote_code=trusted,
        weights_only=True,
        output_loading_info=True,
    )
    # transformers would leave them random.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused or ())):
        raise ValueError(f"its weights lack {missing[0]}")
    return model.to(device).eval()
