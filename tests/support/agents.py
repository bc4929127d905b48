"""Scripts a random model's replies, and checks responses against the published schemas."""

import contextlib
import json
import time

import openresponses_types.types as open_responses
import pydantic
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.live_server import fetch

KEY = "key-for-agents"
_END_TOKEN = 2
_OPEN_RESPONSES_EVENTS = {
    next(iter(model.model_fields["type"].annotation)).value: model
    for name, model in vars(open_responses).items()
    if name.endswith("StreamingEvent")
}
_OPENAI_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_ANTHROPIC_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def call(name, **arguments):
    """A tool call as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextlib.contextmanager
def replying(stages, reply):
    """The model says `reply(prompt)` to each prompt. Gives the list of prompts, as it grows."""
    runner, scripts, prompts = stages.engine.runner, {}, []
    forward = runner.forward

    def script(sequence):
        if sequence.id not in scripts:
            prompts.append(stages.tokenizer.decode(sequence.tokens[: sequence.prompt_length]))
            scripts[sequence.id] = [*stages.tokenizer.encode(reply(prompts[-1])), _END_TOKEN]
        return scripts[sequence.id]

    def steered(chunks):
        forward(chunks)
        rows = ((c.sequence, each) for c in chunks if c.samples for each in (c.sequence, *c.draft))
        for row, (sequence, position) in enumerate(rows):
            ids = script(sequence)
            runner.logits.data[row, ids[min(position.generated, len(ids) - 1)]] += 1000

    runner.forward = steered
    try:
        yield prompts
    finally:
        runner.forward = forward


def slow_down(rig, monkeypatch):
    """Makes each step of the engine outlast several keep-alive intervals."""
    step = rig.stages.engine.step
    monkeypatch.setattr("octavo.api.streaming._KEEP_ALIVE_SECONDS", 0.03)
    monkeypatch.setattr(rig.stages.engine, "step", lambda: time.sleep(0.3) or step())


def named_events(text):
    """The JSON of each event. Comments are passed over, as clients do."""
    events = []
    for block in text.split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def post(rig, path, body):
    """Posts a body, checks that the status is 200, and returns the response."""
    status, answer, _ = fetch(rig.url + path, body)
    assert status == 200, answer
    return answer


def checked_response(response, open_schema=True):
    """Checks a /v1/responses object against OpenAI's types and, if `open_schema`, Open Responses.

    Open Responses has no custom tools, no tool search and no JSON schema in `text`.
    """
    Response.model_validate(response, strict=True)
    if open_schema:
        open_responses.ResponseResource.model_validate(response)
    return response


def checked_response_events(text, open_schema=True):
    """Parses a /v1/responses stream, and checks its events' types, numbers and order."""
    events = named_events(text)
    for event in events:
        _OPENAI_EVENT.validate_python(event, strict=True)
        if open_schema:
            _OPEN_RESPONSES_EVENTS[event["type"]].model_validate(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events].count("response.created") == 1
    assert events[0]["type"] == "response.created"
    return events


def checked_message_events(text):
    """Parses a /v1/messages stream, and checks its events against Anthropic's types."""
    events = named_events(text)
    for event in events:
        if event["type"] not in ("ping", "error"):  # the client has no types for these
            _ANTHROPIC_EVENT.validate_python(event, strict=True)
    assert [event["type"] for event in events].count("message_start") == 1
    assert events[0]["type"] == "message_start"
    return events
