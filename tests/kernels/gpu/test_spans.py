"""Images' embeddings on the Triton kernels: bidirectional attention, M-RoPE and DeepStack."""

from dataclasses import replace

import pytest
import torch

from octavo.engine.types import EmbeddingSpan
from tests.support.engines import load, logits_of, random_ids, relative_error, request
from tests.support.families import save_with_vision
from tests.support.gpu import DEVICE

pytestmark = pytest.mark.gpu
SETTINGS = {"device": DEVICE, "threads": 1, "max_num_seqs": 1, "disable_prefix_caching": True}
SETTINGS |= {"max_model_len": 8, "max_num_batched_tokens": 4, "enable_embedding_spans": True}


@pytest.mark.parametrize(("family", "width"), [("gemma3", 72), ("qwen3_vl", 144)])
def test_logits_match_the_reference(tmp_path, family, width):
    save_with_vision(tmp_path, family)
    vectors = torch.randn(4, width, generator=torch.Generator().manual_seed(0)).numpy().tobytes()
    span = EmbeddingSpan(1, 4, vectors, "float32", b"image", columns=2)
    asked = replace(request("target", random_ids(6), 1), spans=(span,))
    found, expected = (
        logits_of(load(tmp_path, kernels=kernels, quantization="none", **SETTINGS), asked)[0]
        for kernels in ("triton-bf16", "reference")
    )
    assert relative_error(found, expected) < 0.03
