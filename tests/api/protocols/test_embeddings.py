"""/v1/embeddings through the official client, against the sentence-transformers library."""

import asyncio
import importlib.util
from pathlib import Path

import numpy as np
import openai
import pytest

from octavo.api.errors import status_of
from octavo.config.served_model import resolve_pooling
from octavo.config.settings import Settings
from octavo.errors import RequestError
from octavo.frontend.embeddings import EmbeddingPipeline, EmbeddingRequest
from tests.support.live_server import fetch
from tests.support.server import MINILM, minilm, serving

TEXTS = ["Hello", "The cat sat on the mat.", " Ünïcödé 日本語 🙂 [SEP]\n", "long words " * 120, " "]
TEXTS += [f"Sentence {n} is " + "very " * n + "long." for n in range(50)]


@pytest.fixture(scope="module")
def both(wide):
    with serving(wide, embedding_model=MINILM, allow_token_ids=True) as rig:
        yield rig


@pytest.fixture(scope="module")
def library():
    return minilm()


def embed(rig, given, model=MINILM, **options):
    answer = rig.openai.embeddings.create(model=model, input=given, **options)
    assert answer.model == MINILM
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data]), answer.usage


def test_float_and_base64_are_the_librarys_vectors(both, library):
    expected = library.encode(TEXTS)
    for options in ({"encoding_format": "float"}, {}):  # the client asks for base64 by itself
        found, usage = embed(both, TEXTS, **options)
        assert (found * expected).sum(1).min() > 0.9999 and abs(found - expected).max() < 1e-5
        tokens = sum(map(len, library.tokenizer(TEXTS).input_ids))
        assert usage.prompt_tokens == usage.total_tokens == tokens


def test_every_shape_of_input_and_any_name_give_the_same_vector(both, library):
    text, ids = TEXTS[1], library.tokenizer(TEXTS[1]).input_ids
    for given in (text, [text], ids, [ids, ids]):
        found, _ = embed(both, given, "text-embedding-3-small")
        assert abs(found - library.encode([text])).max() < 1e-5


def test_langchains_token_ids_are_refused_with_the_setting_that_sends_text(
    wide, library, monkeypatch
):
    from langchain_openai import OpenAIEmbeddings

    # LiteLLM ships tiktoken's vocabulary, which would otherwise be downloaded.
    litellm = Path(importlib.util.find_spec("litellm").origin).parent
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(litellm / "litellm_core_utils/tokenizers"))
    with serving(wide, embedding_model=MINILM) as rig:
        client = {"model": MINILM, "base_url": f"{rig.url}/v1", "api_key": "-"}
        advice = "check_embedding_ctx_length=False.*allow_token_ids"
        with pytest.raises(openai.BadRequestError, match=advice):
            OpenAIEmbeddings(**client).embed_query("hello world")
        mended = OpenAIEmbeddings(**client, check_embedding_ctx_length=False)
        assert abs(mended.embed_query("hello world") - library.encode("hello world")).max() < 1e-5
        assert fetch(f"{rig.url}/v1/embeddings", {"input": ["a", [5]]})[0] == 400
        assert fetch(f"{rig.url}/v1/embeddings", {"input": "a", "normalize": True})[0] == 200


def test_dimensions_keeps_the_first_at_unit_length(both, library):
    expected = library.encode(TEXTS[:2], truncate_dim=50, normalize_embeddings=True)
    assert abs(embed(both, TEXTS[:2], dimensions=50)[0] - expected).max() < 1e-5


def test_a_long_input_is_refused_with_both_numbers_or_cut_as_the_library_does(both, library):
    texts, before = ["short", "one two three " * 100], len(both.embedders.jobs)
    with pytest.raises(openai.BadRequestError, match=r"256 tokens, but input\[1\] has 302") as no:
        embed(both, texts)
    assert no.value.code == "context_length_exceeded" and len(both.embedders.jobs) == before
    found, usage = embed(both, texts, extra_body={"truncate_prompt_tokens": -1})
    assert abs(found - library.encode(texts)).max() < 1e-5 and usage.prompt_tokens == 3 + 256
    found, _ = embed(both, texts[1], extra_body={"truncate_prompt_tokens": 4})
    assert abs(found - library.encode(["one two"])).max() < 1e-5


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": ""}, "input[0]"),
        ({"input": []}, "input[0]"),
        ({"input": ["a", []]}, "input[1]"),
        ({"input": [1.5]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a" * (2**20 + 1)}, "input[0]"),
        ({"input": ["a " * 2**16, [100_000]], "truncate_prompt_tokens": 9}, "input[1]"),
        ({"input": [-1]}, "input[0]"),
        ({"dimensions": 385}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"normalize": False}, "normalize"),
        ({"use_activation": False}, "normalize"),
        ({"embd_normalize": 1}, "embd_normalize"),
        ({"lora_path": "sql"}, "lora_path"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_field(both, body, param):
    status, answer, _ = fetch(f"{both.url}/v1/embeddings", {"input": "a"} | body)
    assert (status, answer["error"]["param"]) == (400, param)


def test_it_is_listed_counts_in_health_and_does_not_chat(both, monkeypatch):
    assert [model.id for model in both.openai.models.list()] == ["org/wide", MINILM]
    assert both.openai.models.retrieve(MINILM).max_model_len == 256
    with pytest.raises(openai.BadRequestError, match="answers at /v1/embeddings"):
        both.openai.completions.create(model=MINILM, prompt="a")
    assert both.openai.completions.create(model="any", prompt="a", max_tokens=1).model == "org/wide"
    assert fetch(f"{both.url}/health")[1]["models"][MINILM]["status"] == "ok"
    monkeypatch.setattr(both.embedders, "status", "loading")
    paths = "/health", f"/health?model={MINILM}", "/health_generate", "/health?model=org/wide"
    assert [fetch(both.url + path)[0] for path in paths] == [503, 503, 503, 200]


def test_without_the_setting_the_route_names_the_flag(rig):
    with pytest.raises(openai.NotFoundError, match="--embedding-model"):
        embed(rig, "a")


class Slow:
    """Embeds one job at a time, in the order of their coming."""

    def __init__(self, real):
        self.tokenize, self.turn, self.done, self.given_up = real.tokenize, asyncio.Lock(), 0, False

    async def embed(self, job):
        async with self.turn:
            await asyncio.sleep(0.005)
            self.done += 1
            assert len(job.inputs) * len(job.inputs[0].ids) <= 2048
            return [bytes([passage.ids[0]]) for passage in job.inputs]

    async def failed(self, stage):
        return self.given_up


def behind_slow(rig, **given):
    settings, slow = (
        Settings(embedding_model=MINILM, allow_token_ids=True, **given),
        Slow(rig.embedders),
    )
    return slow, EmbeddingPipeline(slow, resolve_pooling(settings)[0], settings)


def test_a_huge_request_does_not_block_others_and_stops_when_its_client_leaves(both, monkeypatch):
    monkeypatch.setattr("octavo.frontend.pooling._MAX_HELD", 3000)

    async def main():
        slow, pipeline = behind_slow(both)
        huge = asyncio.create_task(pipeline.embed(many := EmbeddingRequest([[5] * 256] * 2048)))
        while not slow.done:
            await asyncio.sleep(0.001)
        with pytest.raises(RequestError, match="Too many inputs"):
            await pipeline.embed(many)
        answer = await pipeline.embed(EmbeddingRequest([[7], [8] * 9, [9] * 3]))
        assert answer.vectors == [b"\7", b"\10", b"\11"] and slow.done < 20
        huge.cancel()
        await asyncio.sleep(0.02)
        done = slow.done
        await asyncio.sleep(0.03)
        assert slow.done == done

    asyncio.run(main())


@pytest.mark.parametrize("code", ["timeout", "start_failed", "replica_lost"])
def test_a_request_fails_if_no_embedder_answers(both, monkeypatch, code):
    monkeypatch.setattr("octavo.frontend.stages._HEALTH_POLL_SECONDS", 0.01)

    async def main():
        slow, pipeline = behind_slow(both, request_timeout_s=0.05 if code == "timeout" else 60)
        slow.given_up = code == "start_failed"
        await slow.turn.acquire()
        if code == "replica_lost":
            slow.turn = None
        await pipeline.embed(EmbeddingRequest(["a"]))

    with pytest.raises(RequestError) as ended:
        asyncio.run(main())
    assert (ended.value.code, status_of(ended.value)) == (code, 504 if code == "timeout" else 503)
