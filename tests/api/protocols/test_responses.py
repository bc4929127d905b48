"""/v1/responses: the tools and histories that agents send, and answers that fit the schemas."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.agents import (
    call,
    checked_response,
    checked_response_events,
    post,
    slow_down,
)
from tests.support.chat_templates import FAMILIES
from tests.support.live_server import fetch

PATH = "/v1/responses"
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64," + "QUJD" * 500}
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
RUN = {"type": "function", "name": "run", "strict": False, "parameters": COMMAND}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
}
PLANS = {
    "type": "namespace",
    "name": "plans",
    "description": "Keeps plans.",
    "tools": [{"type": "function", "name": "show"}, {"type": "custom", "name": "write"}],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": COMMAND}
WEB = {"type": "web_search", "external_web_access": False}
UNTHINKING = {"reasoning": {"effort": "none"}}  # a random model would never end its reasoning


def message(role, *parts):
    parts = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"type": "message", "role": role, "content": parts}


# In the shape of Codex's first request.
CODEX = {
    "input": [
        message("developer", "Be an agent."),
        message("user", "In /src."),
        message("user", "Go"),
    ],
    "tools": [RUN, PATCH, PLANS, SEARCH, WEB],
    "tool_choice": "auto",
    "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
    "include": ["reasoning.encrypted_content"],
    "text": {"verbosity": "low"},
    "store": False,
    "prompt_cache_key": "thread",
    "client_metadata": {"turn_id": "1"},
}


@pytest.fixture(autouse=True, scope="module")
def template(rig):
    rig.stages.use_template("effort={{ reasoning_effort }}\n" + FAMILIES["hermes"].template)
    yield
    rig.stages.use_template(None)


def prompt_of(rig, items, **fields):
    post(rig, PATH, {"input": items, "max_output_tokens": 1} | fields)
    return rig.stages.last_prompt


def answers(rig, body, said, open_schema=True):
    """The whole response, the streamed one and its events, all checked."""
    with rig.stages.saying(said):
        whole = checked_response(post(rig, PATH, body), open_schema)
        events = checked_response_events(post(rig, PATH, body | {"stream": True}), open_schema)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return whole, events[-1]["response"], events


def test_codexs_kinds_of_tool_are_called_and_the_calls_go_back(rig):
    text = 'a "b"\n\\ é\t😀'
    calls = [call("plans.show"), call("patch", input=text), call("plans.write", input="x")]
    calls += [call("tool_search", cmd="find"), call("run", cmd="ls")]
    said = "\n".join(calls).replace("\\u00e9", "é").replace("\\ud83d\\ude00", "😀")
    whole, streamed, events = answers(rig, CODEX, said, open_schema=False)
    assert "Keeps plans." in rig.stages.last_prompt and "start: /.+/s" in rig.stages.last_prompt
    assert "web_search" not in rig.stages.last_prompt
    for response in (whole, streamed):
        unnamed = ("id", "call_id", "status")
        assert [{k: v for k, v in i.items() if k not in unnamed} for i in response["output"]] == [
            {"type": "function_call", "namespace": "plans", "name": "show", "arguments": "{}"},
            {"type": "custom_tool_call", "name": "patch", "input": text},
            {"type": "custom_tool_call", "namespace": "plans", "name": "write", "input": "x"},
            {"type": "tool_search_call", "execution": "client", "arguments": {"cmd": "find"}},
            {"type": "function_call", "name": "run", "arguments": '{"cmd": "ls"}'},
        ]
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == text + "x"

    kinds = {"tool_search_call": "tool_search_output"}
    results = [
        {
            "type": kinds.get(i["type"], i["type"] + "_output"),
            "call_id": i["call_id"],
            "output": "ok",
        }
        for i in streamed["output"]
    ]
    prompt = prompt_of(rig, CODEX["input"] + streamed["output"] + results)
    assert said.replace("\n<tool_call>", "<tool_call>") in prompt
    assert prompt.count("<|im_start|>tool\n") == 5


@given(st.text(st.characters(codec="utf-8")), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_deltas_join_to_its_input_however_it_is_cut(text, ascii_only, size):
    from octavo.api.protocols.common.writer import Block
    from octavo.api.protocols.responses.output_items import CustomCall
    from octavo.api.protocols.responses.tools import ClientTool

    written, block = json.dumps({"input": text}, ensure_ascii=ascii_only), Block("call", 0)
    item, sent = CustomCall(block, ClientTool("custom", "patch", None, {})), ""
    for start in range(0, len(written), size):
        block.parts.append(written[start : start + size])
        sent += "".join(fields["delta"] for _, fields in item.grown(block.parts[-1]))
    assert text.rstrip("\ufffd") == sent
    assert sent + "".join(fields.get("delta", "") for _, fields in item.closed()) == text


def test_input_items_add_and_remove_tools_and_change_settings(rig):
    def offered(*items):
        body = {"input": [*items, message("user", "Go")], "tools": [RUN], "max_output_tokens": 1}
        response = post(rig, PATH, body | {"reasoning": {"effort": "low"}})
        names = [tool["name"] for tool in response["tools"]]
        assert rig.stages.last_prompt.count('"type": "function"') == len(names)
        return names

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    added = {"type": "additional_tools", "role": "developer", "tools": [PLANS]}
    found = {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [PATCH]}
    plans = {"type": "namespace", "name": "plans"}
    assert offered(added, added, found) == ["run", "plans.show", "plans.write", "patch"]
    assert offered(added, update(remove=[plans], add=[{"definition": PATCH}])) == ["run", "patch"]
    assert offered(added, update(replace=[{"reference": plans}])) == ["plans.show", "plans.write"]
    assert offered(update(replace=[])) == [] and "effort=low" in rig.stages.last_prompt
    offered({"type": "configuration_update", "reasoning": {"effort": "high"}})
    assert "effort=high" in rig.stages.last_prompt
    form = {"type": "json_schema", "name": "it", "schema": {"const": 7}}
    items = [{"type": "configuration_update", "text": {"format": form}}, message("user", "Go")]
    assert rig.openai.responses.create(model="any", input=items, **UNTHINKING).output_text == "7"


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "function", "name": "plans.show"}, "show"),
        ({"type": "function", "name": "show"}, "show"),
        ({"type": "custom", "name": "digit"}, "digit"),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEB, {"name": "show"}]}, "show"),
    ],
)
def test_a_call_can_be_forced(rig, choice, called):
    form = {"type": "grammar", "syntax": "regex", "definition": "[0-9]"}
    tools = [RUN, PLANS, WEB, {"type": "custom", "name": "digit", "format": form}]
    body = {"input": "Go", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    (item,) = checked_response(post(rig, PATH, body | UNTHINKING), called == "show")["output"]
    assert item["name"] == called and item.get("input", "0") in list("0123456789")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [RUN, WEB], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [RUN], "tool_choice": {"type": "custom", "name": "other"}}, "other"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tools": [RUN | {"type": "functoin"}]}, "functoin"),
        ({"tools": [PLANS, RUN | {"name": "plans.show"}]}, "two are named plans.show"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"id": "fc_1"}]}, "item_reference"),
        ({"input": [{"type": "function_call"}]}, "name: Field required"),
        ({"input": [{"type": "additional_tools", "tools": [RUN]}]}, "no message"),
        ({"input": [message("user", "Go"), {"type": "compaction_trigger"}]}, "compaction_trigger"),
        ({"input": [message("user", IMAGE), message("developer", "Look.")]}, "image 1 is not"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(rig, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        rig.openai.responses.create(**{"model": "any", "input": "Hi"} | fields)


CALLED = {"type": "function_call", "call_id": "c", "name": "run", "arguments": ""}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "done"}
NOTE = "[image omitted: this model reads only text]"


@pytest.mark.parametrize(
    ("items", "shown"),
    [
        ([CALLED, RESULT | {"output": [{"type": "input_text", "text": "a"}, IMAGE]}], f"a\n{NOTE}"),
        ([CALLED, RESULT, message("user", IMAGE)], NOTE),
        ([message("user", IMAGE), message("user", "Never mind.")], NOTE),
        ([message("user", {"type": "input_file"}), CALLED, RESULT], "[file omitted"),
        ([message("assistant", {"type": "refusal", "refusal": "I will not."})], "I will not."),
        ([{"type": "web_search_call", "id": "ws_1", "action": {"query": "kiwis"}}], "kiwis"),
        ([{"type": "mcp_call", "name": "docs", "output": "Page 9"}], "Page 9"),
        ([{"type": "image_generation_call", "result": "QUJD" * 500}], "[image_generation_call"),
        ([{"type": "computer_call_output", "output": IMAGE}], "[computer_call_output"),
        ([{"type": "compaction", "encrypted_content": "QUJD"}], "[compaction]"),
        ([{"type": "apply_patch_call_output", "call_id": "c", "status": "failed"}], "failed"),
        ([{"type": "mcp_call", "id": "QUJD", "arguments": {"id": "order-9"}}], "order-9"),
        ([{"type": "invented_later", "text": "Mind this."}], "Mind this."),
        ([{"type": "reasoning", "summary": [], "encrypted_content": "QUJD"}], "Go<|im_end|>"),
        ([{"type": "item_reference", "id": "rs_1"}], "Go<|im_end|>"),
    ],
)
def test_any_part_of_a_history_becomes_its_text_or_a_placeholder(rig, items, shown):
    prompt = prompt_of(rig, [message("user", "Go"), *items])
    assert shown in prompt and "QUJD" not in prompt


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_output_tokens": 3, "top_logprobs": 2, "reasoning": {"effort": "minimal"}},
        {"tools": [RUN, PLANS, WEB], "instructions": "Be brief.", "metadata": {"a": "b"}},
        {"tools": [RUN], "tool_choice": {"type": "allowed_tools", "tools": [{"name": "run"}]}},
        {"tools": [RUN], "tool_choice": "none", "temperature": 0.5},
        {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 9},
    ],
)
def test_every_answer_and_event_fits_open_responses_and_the_clients_types(rig, fields):
    said = f"<think>Hm.</think>Well.\n{call('run', cmd='ls')}"
    whole, _, events = answers(rig, {"input": "Hi"} | fields, said)
    assert (whole["temperature"], whole["top_p"]) == (fields.get("temperature", 1), 1)
    thoughts = [e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta"]
    assert "".join(thoughts) == whole["output"][0]["summary"][0]["text"]


def test_a_json_schema_is_repeated_as_openai_does(rig):
    form = {"type": "json_schema", "name": "it", "schema": {"const": 7}, "strict": True}
    whole, _, _ = answers(rig, {"input": "Hi", "text": {"format": form}}, "7", open_schema=False)
    assert whole["text"]["format"].items() >= form.items()


def test_an_idle_stream_gets_keep_alive_events(rig, monkeypatch):
    slow_down(rig, monkeypatch)
    with rig.stages.saying("Yes"):
        text = post(rig, PATH, {"input": "Hi", "stream": True})
        with rig.openai.responses.stream(model="any", input="Hi") as stream:
            assert stream.get_final_response().output_text == "Yes"
    kinds = [event["type"] for event in checked_response_events(text)]
    assert kinds[1:3] == ["response.in_progress"] * 2 and kinds[-1] == "response.completed"


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_stream_that_is_cut_short_ends_with_its_own_events(rig, ending):
    asked = {"model": "any", "input": "Hi", "stream": True, "extra_body": {"ignore_eos": True}}
    with rig.openai.responses.with_streaming_response.create(**asked) as stream:
        lines = stream.iter_lines()
        begun = [next(lines), next(lines)]
        if ending == "cancelled":
            name = json.loads(begun[1].removeprefix("data: "))["response"]["id"]
            fetch(f"{rig.url}/abort/{name}", b"")
        rig.stages.broken = ending == "failed"
        try:
            *_, before, last = checked_response_events("\n".join([*begun, *lines, ""]))
        finally:
            rig.stages.broken = False
    assert last["response"]["status"] == ending
    assert last["response"]["output"][-1]["status"] == "incomplete"
    if ending == "failed":
        assert (before["type"], before["code"]) == ("error", "replica_lost")
        assert last["type"] == "response.failed"
        assert last["response"]["error"] == {"code": "server_error", "message": before["message"]}


def test_a_websocket_is_declined_with_the_status_that_means_use_http(rig):
    with pytest.raises(InvalidStatus, match="426"):
        connect(rig.url.replace("http", "ws") + PATH, proxy=None)
    assert fetch(rig.url + PATH, headers={"Upgrade": "websocket"})[0] == 426
    assert fetch(rig.url + PATH)[0] == 405


@pytest.mark.parametrize(("stop", "status"), [("END", "incomplete"), ("</tool", "completed")])
def test_a_call_that_a_stop_string_cuts_off_is_incomplete(rig, stop, status):
    said = f"{call('run', cmd='ls')}\n{call('run', cmd='END')}"
    *responses, events = answers(rig, {"input": "Hi", "tools": [RUN], "stop": stop}, said)
    assert events[-1]["type"] == f"response.{status}"
    for response in responses:
        statuses = [item["status"] for item in response["output"]]
        assert statuses == (["completed", "incomplete"] if stop == "END" else ["completed"])
        assert (response["status"], response["incomplete_details"]) == (status, None)


@pytest.mark.parametrize("before", ["", "<think>a b</think>", "<think>日本</think>\n\n"])
@pytest.mark.parametrize("after", ["", f"\n{call('run', cmd='ls')}"])
def test_the_logprobs_of_a_text_spell_that_text(rig, before, after):
    body = {"input": "Hi", "tools": [RUN], "top_logprobs": 1}
    *responses, events = answers(rig, body, f"{before}It is 語 x{after}")
    deltas = [e for e in events if e["type"] == "response.output_text.delta"]
    texts = [i["content"] for r in responses for i in r["output"] if i["type"] == "message"]
    for parts in (*texts, deltas):
        spelt = bytes(b for part in parts for entry in part["logprobs"] for b in entry["bytes"])
        assert spelt.decode() == "It is 語 x"
