"""Reranking through Cohere's clients and in vLLM's form, against sentence-transformers."""

import struct

import cohere
import httpx
import pytest
import torch
import transformers

from octavo.config.served_model import resolve_pooling, resolve_task
from octavo.config.settings import Settings, read_settings
from octavo.errors import StartupError
from octavo.models.pooling.inputs import EmbedJob, Pair, TokenizeJob
from octavo.models.pooling.rerank_model import RerankModel
from tests.support.engines import save_tiny
from tests.support.real_models import MINILM, MS_MARCO
from tests.support.server import serving

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.7 million inhabitants.", ""]
DOCUMENTS += ["Größe, 人口 and 🙂", "The city grew. " * 200]


@pytest.fixture(scope="module")
def rig(wide):
    with serving(wide, rerank_model=MS_MARCO) as running:
        yield running


@pytest.fixture(scope="module")
def predict():
    from sentence_transformers import CrossEncoder

    (config,) = resolve_pooling(Settings(rerank_model=MS_MARCO))
    return CrossEncoder(str(config.weight_files()[0].parent), device="cpu").predict


def post(rig, path, **body):
    return httpx.post(rig.url + path, json=body, timeout=60)


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
@pytest.mark.parametrize("query", [QUERY, QUERY * 40, QUERY * 200], ids=["short", "half", "long"])
def test_coheres_clients_get_the_scores_of_cross_encoder(rig, predict, client, query):
    results = (
        client("-", base_url=rig.url).rerank(model="any", query=query, documents=DOCUMENTS).results
    )
    expected = predict([(query, document) for document in DOCUMENTS])
    scores = [result.relevance_score for result in results]
    assert scores == sorted(scores, reverse=True) and len(scores) == len(DOCUMENTS)
    assert scores == pytest.approx([expected[result.index] for result in results], abs=1e-4)


def test_jinas_form_gets_its_documents_back(rig):
    documents = [{"text": DOCUMENTS[0]}, {"text": DOCUMENTS[1], "id": 7}]
    answer = post(rig, "/rerank", query=QUERY, documents=documents, top_n=1).json()
    assert [(r["index"], r["document"]) for r in answer["results"]] == [(1, documents[1])]
    assert answer["model"] == MS_MARCO and answer["usage"]["total_tokens"] > 20
    assert post(rig, "/v1/rerank", query=QUERY, documents=[]).json()["results"] == []


def test_score_takes_one_query_or_one_for_each_document(rig, predict):
    for queries in QUERY, [QUERY, "Museums"]:
        data = post(rig, "/score", text_1=queries, text_2=DOCUMENTS[:2], use_activation=True).json()
        pairs = zip([QUERY] * 2 if queries == QUERY else queries, DOCUMENTS, strict=False)
        expected = predict(list(pairs), activation_fn=torch.nn.Sigmoid())
        assert [each["score"] for each in data["data"]] == pytest.approx(expected, abs=1e-4)


def test_documents_are_cut_as_asked_and_special_tokens_stay_text(rig):
    def tokens(document, **options):
        answer = post(rig, "/v2/rerank", query="a", documents=[document], **options)
        return answer.json()["usage"]["total_tokens"]

    assert tokens(DOCUMENTS[-1], max_tokens_per_doc=6) == 10
    assert tokens(DOCUMENTS[-1], truncate_prompt_tokens=20) == 20
    assert tokens("[SEP]") == tokens("[ sep ]") > tokens("a")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/rerank", {"documents": ["a"]}, "query"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0]"),
        ("/rerank", {"query": "a", "documents": ["b"] * 2049}, "documents"),
        ("/rerank", {"query": "a" * 10_000, "documents": ["b"] * 2000}, "documents"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1"),
        (
            "/score",
            {"text_1": "a", "text_2": "b", "truncate_prompt_tokens": 3},
            "truncate_prompt_tokens",
        ),
        ("/v1/chat/completions", {"model": MS_MARCO}, "model"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_field(rig, path, body, field):
    answer = post(rig, path, **body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, field)


def test_qwen3_reranker_gives_the_probability_of_yes_against_no(smol, tmp_path):
    folder, tokenizer = (
        tmp_path / "Qwen3-Reranker",
        transformers.AutoTokenizer.from_pretrained(smol),
    )
    tokenizer.save_pretrained(folder)
    model = save_tiny(folder, "qwen3", vocab_size=len(tokenizer), hidden_size=24, head_dim=8)
    (config,) = resolve_pooling(resolve_task(Settings(model=str(folder))))
    reranker, documents = RerankModel(config), DOCUMENTS[:2]
    inputs = reranker.tokenize(TokenizeJob([Pair(QUERY, each, "Find it") for each in documents]))
    (logits,) = reranker.embed([EmbedJob(inputs)])
    assert config.sigmoid
    for document, given, logit in zip(documents, inputs, logits, strict=True):
        text = tokenizer.decode(given.ids)
        assert (
            f"user\n<Instruct>: Find it\n<Query>: {QUERY}\n<Document>: {document}<|im_end|>" in text
        )
        last = model(**tokenizer(text, return_tensors="pt")).logits[0, -1]
        yes, no = last[tokenizer.convert_tokens_to_ids(["yes", "no"])].tolist()
        assert struct.unpack("<f", logit)[0] == pytest.approx(yes - no, abs=1e-4)


def test_the_task_is_read_from_the_models_files(tiny):
    def served(**given):
        settings = resolve_task(read_settings(given))
        return len(settings.each_model()), {c.name: c.task for c in resolve_pooling(settings)}

    assert served(model=str(tiny), rerank_model=MS_MARCO) == (1, {MS_MARCO: "rerank"})
    assert served(model=MS_MARCO, rerank_replicas=2, served_model_name="r") == (0, {"r": "rerank"})
    both = {MINILM: "embed", MS_MARCO: "rerank"}
    assert served(model=MINILM, rerank_model=MS_MARCO) == (0, both)
    with pytest.raises(StartupError, match="rerank_replicas is given, but no rerank_model"):
        served(model=MINILM, rerank_replicas=2)
    with pytest.raises(StartupError, match="neither a cross-encoder"):
        served(model=str(tiny), task="rerank")
