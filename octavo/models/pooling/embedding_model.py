"""Runs a sentence-transformers model: a transformer, a pooling, and a head of dense layers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from octavo.errors import StartupError, one_line
from octavo.models.loader.source import read_json
from octavo.models.pooling.batching import PoolingModel, load_pretrained
from octavo.models.pooling.config import WITH_ENCODER, Dense, EmbeddingConfig, Normalize
from octavo.models.pooling.inputs import EmbedInput, InputTokenizer


class EmbeddingModel(PoolingModel):
    """An embedding model on one device. `tokenize` prepares inputs, and `embed` runs them."""

    def __init__(self, config: EmbeddingConfig, device: str = "cpu") -> None:
        super().__init__(device, config.dimensions, unit_length=config.head[-1:] == (Normalize(),))
        self._config = config
        self.tokenize: InputTokenizer = InputTokenizer(config)
        files = config.weight_files()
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

    @torch.inference_mode()
    def _forward(self, inputs: list[EmbedInput]) -> Tensor:
        spans = torch.tensor([(p.unpooled, len(p.ids)) for p in inputs], device=self._device)
        outputs = self._backbone(**self._padded(inputs, self.tokenize.pad), return_dict=True)
        states = outputs.last_hidden_state.float()  # [inputs, longest, width]
        vectors = torch.cat([_pool(mode, states, spans) for mode in self._config.poolings], dim=1)
        for step in self._head:
            vectors = step(vectors)
        return vectors[:, : self._config.dimensions].cpu()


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
    is_t5 = read_json(config.folder() / "config.json")["model_type"] in WITH_ENCODER
    loader = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    # BERT's own pooler is never used.
    return load_pretrained(loader, config.folder(), config.source, device, unused="pooler.")
