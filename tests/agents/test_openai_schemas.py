"""Answers against the official client's strict types, and against OpenAI's OpenAPI document.

The document is not part of this project. Those tests run if OPENAI_OPENAPI_FILE names a copy.
"""

import json
import os
from pathlib import Path

import jsonschema
import openai
import pytest
import yaml

from tests.support.agents import call, named_events, post
from tests.support.chat_templates import FAMILIES
from tests.support.live_server import QUESTION, events_of, fetch
from tests.support.server import MINILM, serving

RUN = {"name": "run", "parameters": {"type": "object"}}
SAID = f"<think>Hm.</think>Well.\n{call('run')}"
SEARCH = {"type": "tool_search", "execution": "client"}
NAMESPACE = {"type": "namespace", "name": "ns", "tools": [{"type": "custom", "name": "write"}]}
USAGE = {"stream_options": {"include_usage": True}}
CHATS = [
    {"messages": QUESTION, "tools": [{"type": "function", "function": RUN}]} | USAGE,
    {"messages": QUESTION, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 2},
]
# One token each: OpenAI's types have no null `finish_reason` for a text stream's earlier chunks.
COMPLETIONS = [{"prompt": "Hi", "max_tokens": 1}, {"prompt": "Hi", "max_tokens": 1, "logprobs": 2}]
RESPONSES = [
    {"input": "Hi", "tools": [RUN | {"type": "function"}, SEARCH, NAMESPACE]},
    {"input": "Hi", "max_output_tokens": 7, "top_logprobs": 2},
    {
        "input": "Hi",
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1}}},
    },
    {
        "input": "Hi",
        "tools": [RUN | {"type": "function"}],
        "tool_choice": RUN | {"type": "function"},
    },
]
CALLS = "\n".join([SAID, call("tool_search"), call("ns.write", input="x")])


@pytest.fixture(scope="module")
def rig(wide):
    with serving(wide, quantization="none", embedding_model=MINILM) as running:
        running.stages.use_template(FAMILIES["hermes"].template)
        yield running


@pytest.fixture(scope="module")
def check():
    """Checks a value against one of the document's schemas."""
    path = os.environ.get("OPENAI_OPENAPI_FILE") or pytest.skip("OPENAI_OPENAPI_FILE is not set")
    components = with_nulls(yaml.safe_load(Path(path).read_text())["components"])

    def checking(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        errors = jsonschema.Draft202012Validator(schema).iter_errors(value)
        error = jsonschema.exceptions.best_match(errors)
        assert not error, f"{name} at {error.json_path}: {error.message}\n{json.dumps(value)}"

    return checking


def with_nulls(node):
    """Rewrites OpenAPI 3.0's `nullable`, which the document still uses, as JSON Schema."""
    if isinstance(node, list):
        return list(map(with_nulls, node))
    if not isinstance(node, dict):
        return node
    node = {key: with_nulls(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


def test_the_official_client_takes_every_answer_in_its_strict_mode(rig):
    client = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="-", _strict_response_validation=True)
    routes = {client.chat.completions: CHATS, client.completions: COMPLETIONS}
    for route, bodies in (routes | {client.responses: RESPONSES}).items():
        for body in bodies:
            with rig.stages.saying(CALLS if route is client.responses else SAID):
                assert route.create(model="any", **body).model == "org/wide"
                assert list(route.create(model="any", **body, stream=True))
    assert client.embeddings.create(model=MINILM, input="a", encoding_format="float").data
    assert [model.id for model in client.models.list()] == ["org/wide", MINILM]


def test_completions_fit_the_openapi_document(check, rig):
    with rig.stages.saying(SAID):
        for body in CHATS:
            check("CreateChatCompletionResponse", post(rig, "/v1/chat/completions", body))
            for chunk in events_of(post(rig, "/v1/chat/completions", body | {"stream": True})):
                check("CreateChatCompletionStreamResponse", chunk)
        for body in COMPLETIONS:
            check("CreateCompletionResponse", post(rig, "/v1/completions", body))
            for chunk in events_of(post(rig, "/v1/completions", body | {"stream": True})):
                check("CreateCompletionResponse", chunk)


@pytest.mark.parametrize("body", RESPONSES)
def test_responses_fit_the_openapi_document(check, rig, body):
    with rig.stages.saying(CALLS):
        check("Response", post(rig, "/v1/responses", body))
        for event in named_events(post(rig, "/v1/responses", body | {"stream": True})):
            check("ResponseStreamEvent", event)


def test_a_failed_stream_fits_the_openapi_document(check, rig):
    asked = {"model": "any", "input": "Hi", "stream": True, "extra_body": {"ignore_eos": True}}
    with rig.openai.responses.with_streaming_response.create(**asked) as stream:
        rig.stages.broken = True
        try:
            events = named_events(stream.read().decode())
        finally:
            rig.stages.broken = False
    assert events[-1]["type"] == "response.failed"
    for event in events:
        check("ResponseStreamEvent", event)


def test_embeddings_models_and_errors_fit_the_openapi_document(check, rig):
    check("CreateEmbeddingResponse", post(rig, "/v1/embeddings", {"input": ["a", "b"]}))
    check("ListModelsResponse", fetch(f"{rig.url}/v1/models")[1])
    check("Model", fetch(f"{rig.url}/v1/models/org/wide")[1])
    check("ErrorResponse", fetch(f"{rig.url}/v1/responses", {})[1])
