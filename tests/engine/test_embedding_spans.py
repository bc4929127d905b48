"""A prompt is ids plus spans of embeddings, which transformers takes as `inputs_embeds`."""

import dataclasses
import hashlib

import numpy as np
import pytest
import torch

from octavo.engine.types import EmbeddingSpan
from octavo.errors import RequestError
from tests.support.engines import KERNELS, load, logits_of, random_ids, request, run
from tests.support.families import save_family

IDS = random_ids(70)
EXACT = {"quantization": "none", "dtype": "float32"}


def span(start, length, seed=0, width=72):
    vectors = np.random.default_rng(seed).normal(size=(length, width)).astype(np.float32)
    return EmbeddingSpan(
        start, length, vectors.tobytes(), "float32", hashlib.sha256(vectors).digest()
    )


def target(*spans, max_tokens=1):
    return dataclasses.replace(request("target", IDS, max_tokens), spans=spans)


@pytest.mark.parametrize("kernels", KERNELS)
def test_logits_match_transformers(tmp_path, kernels):
    model = save_family(tmp_path, "gemma3")  # which scales its own embeddings, but not an image's
    spans = span(0, 3), span(20, 30, seed=1), span(69, 1, seed=2)
    with torch.no_grad():
        embeddings = model.get_input_embeddings()(torch.tensor(IDS))
        for each in spans:
            vectors = torch.frombuffer(bytearray(each.vectors), dtype=torch.float32)
            embeddings[each.start : each.end] = vectors.view(each.length, -1)
        expected = model(inputs_embeds=embeddings[None]).logits[0, -1:]
    engine = load(tmp_path, kernels=kernels, enable_embedding_spans=True, **EXACT)
    torch.testing.assert_close(logits_of(engine, target(*spans))[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("step", [1, 7, 16, 256])
def test_the_bits_are_the_same_in_any_batch_and_chunking(tiny, step):
    asked = target(span(5, 40), max_tokens=6)
    other = dataclasses.replace(request("other", IDS[:30], 9), spans=(span(2, 9, seed=3),))
    alone, _ = logits_of(load(tiny, enable_embedding_spans=True), asked)
    busy = load(tiny, enable_embedding_spans=True, max_num_batched_tokens=step)
    assert torch.equal(logits_of(busy, other, asked)[0], alone)
    assert torch.equal(logits_of(busy, target())[0], logits_of(load(tiny), target())[0])


def test_the_prefix_cache_is_shared_only_up_to_a_span_that_differs(tiny):
    engine = load(tiny, enable_embedding_spans=True)
    asked = [(span(35, 9),), (span(35, 9),), (span(35, 9, seed=1),), (span(36, 9),), ()]
    cached = [run(engine, target(*spans))["target"].cached_tokens for spans in asked]
    assert cached == [0, 64, 32, 32, 32]


def test_a_span_that_cannot_be_read_is_refused(tiny):
    with pytest.raises(RequestError, match="takes no embedding spans"):
        load(tiny).check(target(span(0, 1)))
    engine = load(tiny, enable_embedding_spans=True)
    for bad in span(-1, 2), span(69, 2), span(0, 2, width=71):
        with pytest.raises(RequestError, match="does not fit"):
            engine.check(target(bad))
