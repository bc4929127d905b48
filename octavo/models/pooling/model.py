"""Runs a sentence-transformers model: a transformer, a pooling, and a head of dense layers."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from octavo.errors import InternalError, RequestError, StartupError, one_line
from octavo.models.pooling.config import WITH_ENCODER, Dense, EmbeddingConfig, Normalize
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, InputTokenizer, group_by_length

logger = logging.getLogger(__name__)

_MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}  # in one forward pass, with padding


class EmbeddingModel:
    """An embedding model on one device. `tokenize` prepares inputs, and `embed` runs them."""

    def __init__(self, config: EmbeddingConfig, device: str = "cpu") -> None:
        self._config, self._device = config, device
        self._unit_length = config.head[-1:] == (Normalize(),)
        self.tokenize, files = InputTokenizer(config), config.weight_files()
        try:
            self._backbone = _load_backbone(config, device)
            self._head = [
                _Dense(step, *files[step.path]).to(device) if isinstance(step, Dense) else normalize
                for step in config.head
            ]
            ids = [self.tokenize.pad] * min(8, config.context_length)
            (sample,) = self._forward([EmbedInput(ids)])
            if len(sample) != config.dimensions:
                raise ValueError(f"it gives {len(sample)} dimensions, not {config.dimensions}")
        except Exception as error:  # transformers, pickle and the model's own code raise any kind
            reason = one_line(error)[:500]
            raise StartupError(f"cannot load embedding model {config.name!r}: {reason}") from error

    def embed(self, jobs: list[EmbedJob]) -> list[list[bytes] | RequestError]:
        """Returns each job's vectors as little-endian float32, or its error.

        The jobs share forward passes.
        """
        inputs = [each for job in jobs for each in job.inputs]
        vectors = torch.empty(len(inputs), self._config.dimensions)
        try:
            for group in group_by_length(inputs, _MAX_BATCH_TOKENS[self._device]):
                vectors[group] = self._forward([inputs[index] for index in group])
        except Exception as error:
            if len(jobs) == 1:
                logger.exception("the embedding model failed")
                return [InternalError(f"Embedding failed: {one_line(error)[:500]}")]
        else:
            each = vectors.split([len(job.inputs) for job in jobs])
            return [self._pack(rows, job.dimensions) for rows, job in zip(each, jobs, strict=True)]
        # Any job may be the cause, and only its request should fail: retry each one alone.
        return [self.embed([job])[0] for job in jobs]

    @torch.inference_mode()
    def _forward(self, inputs: list[EmbedInput]) -> Tensor:
        """Embeds one batch, padded on the right. Returns [inputs, dimensions], on the host."""
        longest, device = max(len(each.ids) for each in inputs), self._device
        padded = [p.ids + [self.tokenize.pad] * (longest - len(p.ids)) for p in inputs]
        spans = torch.tensor([(p.unpooled, len(p.ids)) for p in inputs], device=device)
        attended = torch.arange(longest, device=device) < spans[:, 1:]
        states = self._backbone(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=attended.long(),
            return_dict=True,
        ).last_hidden_state.float()  # [inputs, longest, width]
        vectors = torch.cat([_pool(mode, states, spans) for mode in self._config.poolings], dim=1)
        for step in self._head:
            vectors = step(vectors)
        return vectors[:, : self._config.dimensions].cpu()

    def _pack(self, vectors: Tensor, dimensions: int | None) -> list[bytes] | RequestError:
        """Cuts vectors to `dimensions` and returns their bytes. Unit vectors are renormalised."""
        if dimensions and dimensions < vectors.shape[1]:
            vectors = vectors[:, :dimensions]
            vectors = normalize(vectors) if self._unit_length else vectors
        if not vectors.isfinite().all():
            return InternalError("Embedding failed: a vector is not finite.")
        return [row.tobytes() for row in vectors.numpy().astype("<f4")]


def _pool(mode: str, states: Tensor, spans: Tensor) -> Tensor:
    """Pools hidden states [inputs, tokens, width] over each input's span (start, end) of tokens."""
    if mode in ("cls", "lasttoken"):
        return states[range(len(states)), spans[:, 0] if mode == "cls" else spans[:, 1] - 1]
    positions = torch.arange(states.shape[1], device=states.device)
    inside = ((spans[:, :1] <= positions) & (positions < spans[:, 1:]))[..., None]
    if mode == "max":
        return states.where(inside, -torch.inf).amax(1)
    weights = inside * (positions[:, None] + 1.0 if mode == "weightedmean" else 1.0)
    total = weights.sum(1).sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(1)
    return (states.where(inside, 0) * weights).sum(1) / total


class _Dense(nn.Module):
    """sentence-transformers' Dense module, with the weights in `file`."""

    def __init__(self, step: Dense, file: Path) -> None:
        super().__init__()
        self.linear = nn.Linear(step.inputs, step.outputs, step.bias)
        self.activation: nn.Module = getattr(nn, step.activation)()
        self.residual: nn.Module | None = None
        if step.residual:
            same = step.inputs == step.outputs
            self.residual = nn.Identity() if same else nn.Linear(step.inputs, step.outputs, False)
        if file.suffix == ".bin":
            self.load_state_dict(torch.load(file, "cpu", weights_only=True))
        else:
            self.load_state_dict(load_file(file))

    def forward(self, vectors: Tensor) -> Tensor:
        out: Tensor = self.activation(self.linear(vectors))
        return out + self.residual(vectors) if self.residual else out


def _load_backbone(config: EmbeddingConfig, device: str) -> Any:
    """Loads the transformer through transformers. Of a T5, it loads only the encoder."""
    folder, trusted = config.folder(), config.source.trust_remote_code
    hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    hf_config.use_cache = False
    encoder_only = hf_config.model_type in WITH_ENCODER
    loader = transformers.AutoModelForTextEncoding if encoder_only else transformers.AutoModel
    model, report = loader.from_pretrained(
        folder,
        config=hf_config,
        dtype="auto" if device == "cuda" else torch.float32,
        trust_remote_code=trusted,
        weights_only=True,
        output_loading_info=True,
    )
    # transformers would leave them random. BERT's own pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"its weights lack {missing[0]}")
    return model.to(device).eval()
