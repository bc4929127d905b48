"""/chat, /generate, /abort, /tokenize and /detokenize."""

import io
import json
import time
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai._streaming import SSEDecoder

from octavo.api.protocols.native import PlainChatWriter, StreamedChatBody
from octavo.frontend.types import Delta, Generation, Usage
from octavo.tokenizer.types import Piece
from tests.support.chat_templates import TOOLS
from tests.support.live_server import QUESTION, events_of, fetch


def test_chat_answers_whole_and_as_raw_text(rig):
    text = " One\n\ndata: two\n[DONE]"
    with rig.stages.saying(text):
        whole = fetch(f"{rig.url}/chat", {"messages": QUESTION})[1]
        stream = fetch(f"{rig.url}/chat/stream", {"messages": QUESTION})[1]
    assert rig.stages.admitted[0].sampling.max_tokens == 512
    assert whole.pop("id") and whole.pop("latency_ms") > 0 and whole.pop("tokens_per_second") > 0
    prompt, answer = len(rig.stages.admitted[0].prompt), len(rig.stages.tokenizer.encode(text)) + 1
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    assert whole == {"content": text} | counts
    *pieces, done = (event.data for event in SSEDecoder().iter_bytes(iter([stream.encode()])))
    assert ("".join(pieces), done) == (text, "[DONE]") and done not in pieces


@given(st.lists(st.lists(st.sampled_from(["\r", "\n", " ", ":", "a", "[DO", "NE]"])).map("".join)))
def test_a_streamed_chat_has_the_same_line_breaks_however_it_is_cut(chunks):
    body = StreamedChatBody(messages=QUESTION)
    writer = PlainChatWriter(body, Generation(body.translate(), [[]], "any", streamed=True))
    deltas = (Delta(0, Usage(1), [Piece("text", chunk)]) for chunk in chunks)
    stream = "".join(map(writer.stream_delta, deltas)).encode()
    pieces = [event.data for event in SSEDecoder().iter_bytes(iter([stream]))]
    assert "".join(pieces) == io.StringIO("".join(chunks), newline=None).read()
    assert "[DONE]" not in pieces


def test_generate_with_a_prompt_streams_new_text_unless_told_not_to(rig):
    asked = {"prompt": "a", "seed": 3, "ignore_eos": True}
    events = events_of(fetch(f"{rig.url}/generate", asked)[1])
    whole = fetch(f"{rig.url}/generate", asked | {"stream": False})[1]
    assert whole.keys() == {"request_id", "text", "finish_reason"}
    assert "".join(event["text"] for event in events) == whole["text"]
    endings = [(event["finished"], event["finish_reason"]) for event in events]
    assert endings == [(False, None)] * (len(events) - 1) + [(True, "length")]
    assert rig.stages.admitted[0].sampling.max_tokens == 64


def test_generate_in_sglangs_form_takes_batches_and_streams_cumulatively(rig):
    ids = rig.stages.tokenizer.encode("one two three")
    settings = [{"stop": " thr"}, {"max_new_tokens": 1}, {}]
    with rig.stages.saying("one two three"):
        asked = {"text": ["a", "b c", "d"], "sampling_params": settings, "rid": ["x", "x", "z"]}
        batch = fetch(f"{rig.url}/generate", asked)[1]
        events = events_of(fetch(f"{rig.url}/generate", {"input_ids": [5], "stream": True})[1])
        (lone,) = fetch(f"{rig.url}/generate", {"input_ids": [[5]]})[1]
    assert [(a["text"], a["meta_info"]["id"], a["meta_info"]["finish_reason"]) for a in batch] == [
        ("one two", "x", {"type": "stop", "matched": " thr"}),
        ("one", "x", {"type": "length", "length": 1}),
        ("one two three", "z", {"type": "stop", "matched": 2}),
    ]
    assert [answer["meta_info"]["prompt_tokens"] for answer in batch] == [1, 2, 1]
    assert all("one two three".startswith(event["text"]) for event in events)
    assert (events[-1]["text"], events[-1]["output_ids"]) == (lone["text"], [*ids, 2])
    status, error, _ = fetch(f"{rig.url}/generate", asked | {"rid": ["x", "y"]})
    assert (status, error["error"]["param"]) == (400, "rid")


@pytest.mark.parametrize(
    ("path", "body", "find_id"),
    [
        ("/v1/completions", {"prompt": "a", "n": 2}, lambda event: event["id"]),
        ("/v1/chat/completions", {"messages": QUESTION}, lambda event: event["id"]),
        ("/v1/responses", {"input": "a"}, lambda event: event["response"]["id"]),
        ("/v1/messages", {"messages": QUESTION}, lambda event: event["message"]["id"]),
        ("/v1/chat/completions", {"messages": QUESTION, "rid": "own"}, lambda event: event["id"]),
        ("/generate", {"prompt": "a"}, lambda event: event["request_id"]),
        ("/generate", {"text": "a", "rid": "my/own"}, lambda event: "my/own"),
    ],
)
def test_abort_ends_a_stream_from_any_route(rig, monkeypatch, path, body, find_id):
    step = rig.stages.engine.step
    monkeypatch.setattr(rig.stages.engine, "step", lambda: time.sleep(0.1) or step())
    asked = json.dumps(body | {"stream": True, "max_tokens": 500}).encode()
    with urllib.request.urlopen(rig.url + path, asked) as stream:
        name = find_id(json.loads(next(line for line in stream if line.startswith(b"data"))[5:]))
        assert fetch(f"{rig.url}/abort/{name}", b"")[1] == {"aborted": True}
        endings = {"/v1/responses": '"status":"cancelled"', "/v1/messages": '"stop_reason":null'}
        assert endings.get(path, '"abort"') in stream.read().decode()
    assert fetch(f"{rig.url}/abort/{name}", b"")[1] == {"aborted": False}


def test_tokenize_gives_the_ids_that_a_request_would_get_past_the_context_too(rig):
    tokenizer, text = rig.stages.tokenizer, "Größer<|im_end|> word" * 1000
    found = fetch(f"{rig.url}/tokenize", {"prompt": text, "return_token_strs": True})[1]
    ids = tokenizer.encode(text)
    pieces = tokenizer.convert_ids_to_tokens(ids)
    assert found == {"tokens": ids, "count": len(ids), "max_model_len": 2048, "token_strs": pieces}
    assert fetch(f"{rig.url}/detokenize", {"tokens": ids})[1] == {"prompt": text}
    assert fetch(f"{rig.url}/tokenize", {"prompt": ""})[1]["count"] == 0
    talk = {"messages": QUESTION, "tools": TOOLS}
    rig.openai.chat.completions.create(model="any", max_tokens=1, **talk)
    assert fetch(f"{rig.url}/tokenize", talk)[1]["tokens"] == rig.stages.admitted[0].prompt
    assert fetch(f"{rig.url}/tokenize", {"prompt": "a" * (9 << 20)})[0] == 413
    for path, body in [("tokenize", {}), ("detokenize", {"tokens": [-1]})]:
        assert fetch(f"{rig.url}/{path}", body)[0] == 400


@pytest.mark.parametrize(
    ("path", "body", "priority"),
    [
        ("v1/completions", {"prompt": "a", "priority": 4}, 4),
        ("v1/completions", {"prompt": "a", "priority": 4, "smg_prefill_priority": 2}, -2),
        ("generate", {"text": "a", "smg_prefill_priority": 2, "smg_decode_priority": 3}, -3),
    ],
)
def test_routing_headers_and_priorities_reach_the_generator(rig, path, body, priority):
    short = {"max_tokens": 1, "sampling_params": {"max_new_tokens": 1}}
    headers = {"X-SMG-Routing-Key": "k", "x-smg-target-worker": "1"}
    assert fetch(f"{rig.url}/{path}", body | short, headers)[0] == 200
    (request,) = rig.stages.admitted
    assert (request.priority, request.route.worker) == (priority, 1) and request.route.key
    assert request.route.prefill_priority == -body.get("smg_prefill_priority", -4)
