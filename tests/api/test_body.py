"""The `param` of an error is made of what the client wrote, and never of a class's name."""

import pytest

from octavo.api.body import validate
from octavo.api.protocols.anthropic.request import MessagesBody
from octavo.api.protocols.openai.request import ChatBody
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.errors import RequestError

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("schema", "body", "param"),
    [
        (ChatBody, CHAT | {"function_call": {}}, "function_call.name"),
        (ChatBody, CHAT | {"function_call": "always"}, "function_call"),
        (
            ResponsesBody,
            {"input": [{"type": "function_call", "name": "f", "arguments": 5}]},
            "input[0].function_call.arguments",
        ),
        (
            ResponsesBody,
            {"input": [{"type": "tool_search_call", "arguments": 5}]},
            "input[0].tool_search_call.arguments",
        ),
        (
            ResponsesBody,
            {"input": [{"role": "user", "content": [{"type": "input_text"}]}]},
            "input[0].message.content[0].input_text.text",
        ),
        (ResponsesBody, {"input": [{"type": 5}]}, "input[0].type"),
        (
            MessagesBody,
            {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_an_error_in_a_union_names_the_field(schema, body, param):
    with pytest.raises(RequestError) as caught:
        validate(schema, body)
    assert caught.value.param == param
    assert caught.value.message.startswith(f"{param}: ")
