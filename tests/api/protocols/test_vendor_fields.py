"""A field of vLLM, SGLang or llama.cpp is obeyed or refused by name, on every generating route."""

import json

import pytest

from octavo.api.errors import status_of
from octavo.api.protocols.anthropic.request import MessagesBody
from octavo.api.protocols.native import PlainChatBody, PromptBody
from octavo.api.protocols.openai.request import ChatBody, CompletionBody
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.api.protocols.sglang import SglangBody
from octavo.errors import RequestError
from tests.support.bodies import parse
from tests.support.live_server import QUESTION, events_of, fetch

# Each route's path, schema and smallest valid body.
ROUTES = {
    "chat": ("/v1/chat/completions", ChatBody, {"messages": QUESTION}),
    "responses": ("/v1/responses", ResponsesBody, {"input": "a"}),
    "messages": ("/v1/messages", MessagesBody, {"messages": QUESTION}),
    "plain chat": ("/chat", PlainChatBody, {"messages": QUESTION}),
    "completions": ("/v1/completions", CompletionBody, {"prompt": "a"}),
    "generate": ("/generate", PromptBody, {"prompt": "a", "stream": False}),
    "sglang": ("/generate", SglangBody, {"text": "a"}),
}
CHATS = list(ROUTES)[:4]
every_route = pytest.mark.parametrize("route", ROUTES)
GBNF = 'root ::= "yes"'


def translated(route, fields):
    _, schema, body = ROUTES[route]
    return parse(schema, json.dumps(body | fields).encode()).translate()[0]


def refused(route, fields):
    with pytest.raises(RequestError) as caught:
        translated(route, fields)
    assert status_of(caught.value) == 400 and caught.value.param in caught.value.message
    return caught.value


def post(rig, route, fields):
    path, _, body = ROUTES[route]
    status, answer, _ = fetch(rig.url + path, body | fields)
    assert status == 200, answer
    return answer


@every_route
def test_every_name_for_the_limit_of_tokens_reaches_the_engine(rig, route):
    names = "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict"
    with rig.stages.saying("one two three four"):
        for name in names.split():
            text = json.dumps(post(rig, route, {name: 3}))
            assert "one two three" in text and "four" not in text, name


@every_route
def test_a_grammar_holds_on_every_route(rig, route):
    with rig.stages.saying("no"):
        assert '"yes"' in json.dumps(post(rig, route, {"grammar": GBNF, "max_tokens": 9}))


@every_route
def test_synonyms_and_shared_fields_arrive_in_the_request(route):
    for fields, name, value in [
        ({"min_tokens": 2}, "min_tokens", 2),
        ({"min_new_tokens": 2}, "min_tokens", 2),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, "repetition_penalty", 1.5),
        ({"sampling_seed": 7}, "seed", 7),
        ({"seed": -1}, "seed", None),
        ({"stop_sequences": ["x"], "stop": []}, "stops", ("x",)),
        ({"stop_sequences": ["x"], "stop": "x"}, "stops", ("x",)),
        ({"no_stop_trim": True}, "keep_stop", True),
        ({"include_stop_str_in_output": True}, "keep_stop", True),
        ({"add_special_tokens": False}, "add_special_tokens", False),
        ({"logit_bias": [[5, -1.5]]}, "logit_bias", {5: -1.5}),
        ({"bad_words": ["no"]}, "bad_words", ("no",)),
        ({"rid": "mine"}, "label", "mine"),
        ({"request_id": "mine"}, "label", "mine"),
        ({"cache_salt": "a"}, "cache_salt", "a"),
        ({"extra_key": "a"}, "cache_salt", "a"),
        ({"priority": 3}, "priority", -3 if route == "sglang" else 3),
        ({"sampling_params": {"top_k": 4}}, "top_k", 4),
        ({"n_predict": -1, "max_tokens": 5}, "max_tokens", 5),
        ({"max_new_tokens": 5, "max_tokens": 5}, "max_tokens", 5),
        ({"thinking_token_budget": 0}, "thinking_budget", 0),
        ({"thinking_token_budget": -1}, "thinking_budget", None),
        ({"thinking_budget_tokens": 8}, "thinking_budget", 8),
        ({"reasoning_budget_tokens": 8}, "thinking_budget", 8),
        ({"max_thinking_tokens": 8}, "thinking_budget", 8),
        ({"reasoning": {"max_tokens": 8}}, "thinking_budget", 8),
    ]:
        request = translated(route, fields)
        assert (vars(request) | dict(request.sampling))[name] == value, fields
    assert translated(route, {"n_predict": -1}).max_tokens > 10**9
    for fields, kind, source in [
        ({"ebnf": GBNF}, "grammar", GBNF),
        ({"ebnf": GBNF, "grammar": GBNF}, "grammar", GBNF),
        ({"regex": "a+"}, "regex", "a+"),
        ({"json_schema": '{"title": "cut \\ud83d"}'}, "json", {"title": "cut \ufffd"}),
        ({"structured_outputs": {"choice": ["a"]}}, "choice", ["a"]),
        ({"response_format": {"type": "json_object"}}, "json", {"type": "object"}),
    ]:
        assert translated(route, fields).structured_output[:2] == (kind, source), fields


@every_route
def test_two_parts_of_a_salt_are_not_confused(route):
    pairs = [("a", "b"), ("b", "a"), ("ab", ""), ("a", ""), ("", "")]
    salts = {translated(route, {"cache_salt": a, "extra_key": b}).cache_salt for a, b in pairs}
    assert len(salts) == len(pairs)


def test_sglang_takes_a_salt_for_each_prompt():
    body = {"text": ["a", "b"], "cache_salt": ["x", "y"]}
    requests = parse(SglangBody, json.dumps(body).encode()).translate()
    assert [request.cache_salt for request in requests] == ["x", "y"]
    assert refused("sglang", {"sampling_params": [{}], "top_k": 1}).param == "top_k"


@every_route
def test_synonyms_that_disagree_and_bad_values_are_named_as_they_were_sent(route):
    for fields in [
        {"max_tokens": 1, "n_predict": 2},
        {"seed": 1, "sampling_seed": 2},
        {"stop": "a", "stop_sequences": ["b"]},
        {"rid": "a", "request_id": "b"},
        {"regex": "a", "grammar": GBNF},
        {"top_k": 1, "sampling_params": {"top_k": 2}},
        {"thinking_token_budget": 1, "reasoning": {"max_tokens": 2}},
        {"min_tokens": 9, "max_tokens": 8},
        {"n_predict": "many"},
        {"repeat_penalty": 0},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"cache_salt": "a" * 1025},
        {"bad_words": ["a"] * 257},
    ]:
        message = refused(route, fields).message
        assert any(name in message for name in fields), (fields, message)


@every_route
def test_a_missing_feature_is_refused_unless_its_value_asks_for_nothing(route):
    plain = translated(route, {})
    for name, neutral, asked in [
        ("use_beam_search", False, True),
        ("length_penalty", 1.0, 2),
        ("allowed_token_ids", None, [5]),
        ("truncate_prompt_tokens", None, 5),
        ("documents", [], [{"text": "a"}]),
        ("include_reasoning", True, False),
        ("stop_regex", [], "a+"),
        ("lora_path", None, "sql"),
        ("separate_reasoning", True, False),
        ("custom_params", {}, {"thinking_budget": 5}),
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("dry_multiplier", 0.0, 0.8),
        ("xtc_probability", 0.0, 0.5),
        ("top_n_sigma", -1.0, 1),
        ("dynatemp_range", 0.0, 0.5),
        ("samplers", None, ["top_k"]),
        ("reasoning_format", "auto", "none"),
    ]:
        assert translated(route, {name: neutral}) == plain, name
        error = refused(route, {name: asked})
        assert (error.param, error.code) == (name, "unsupported_parameter")
    idle = {"grammar": "", "repeat_last_n": 64, "mirostat_tau": 5, "cache_prompt": True, "n": 1}
    assert translated(route, idle | {"logit_bias": [], "logprobs": False, "tools": []}) == plain


@pytest.mark.parametrize(
    ("routes", "fields"),
    [
        (["responses", "messages", "plain chat", "generate"], {"n": 2}),
        (["responses", "messages", "plain chat", "generate", "sglang"], {"prompt_logprobs": 0}),
        (["responses", "messages", "generate", "sglang"], {"return_tokens_as_token_ids": True}),
        (["chat", "completions", "responses", "messages", "generate"], {"return_logprob": True}),
        (["messages", "plain chat", "generate", "sglang"], {"logprobs": True}),
        (["responses", "messages", "plain chat", "generate"], {"return_token_ids": True}),
        (["plain chat", "completions", "generate", "sglang"], {"tools": [{"type": "function"}]}),
        (["completions", "generate", "sglang"], {"enable_thinking": False}),
        (["completions", "generate", "sglang"], {"chat_template_kwargs": {"a": 1}}),
    ],
)
def test_what_only_other_routes_can_do_is_refused(routes, fields):
    for route in routes:
        assert refused(route, fields).param in fields


@pytest.mark.parametrize("route", CHATS)
def test_every_switch_for_thinking_reaches_the_template(rig, route, request):
    request.addfinalizer(lambda: rig.stages.use_template(None))
    rig.stages.use_template("{{ messages[-1].content }}={{ enable_thinking }},{{ thinking }}")
    for on in (True, False):
        for fields in [
            {"enable_thinking": on},
            {"thinking": {"type": "enabled" if on else "disabled"}},
            {"reasoning": {"enabled": on}},
            {"reasoning": {"effort": "low" if on else "none"}},
            {"reasoning_effort": "low" if on else "none"},
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": on}},
        ]:
            post(rig, route, fields | {"max_tokens": 1})
            assert rig.stages.last_prompt.endswith(f"={on},{on}"), fields
    assert refused(route, {"enable_thinking": True, "thinking": {"type": "disabled"}})
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert translated(route, {"thinking": thinking}).thinking_budget == 1024


def test_return_token_ids_gives_the_prompts_and_the_answers_streamed_or_not(rig):
    said, asked = "<think>日本</think>two", {"return_token_ids": True, "n": 2}
    ids = [*rig.stages.tokenizer.encode(said), 2]
    with rig.stages.saying(said):
        chat = post(rig, "chat", asked)
        first, *chunks = events_of(post(rig, "chat", asked | {"stream": True}))
        prompt = rig.stages.admitted[0].prompt
        asked["prompt"] = [[5, 6], [7]]
        text = post(rig, "completions", asked)
        events = events_of(post(rig, "completions", asked | {"stream": True}))

    def joined(events, index, key="token_ids"):
        choices = (c for event in events for c in event["choices"] if c["index"] == index)
        return [token for choice in choices for token in choice.get(key, ())]

    assert chat["prompt_token_ids"] == first["prompt_token_ids"] == prompt
    assert not any("prompt_token_ids" in chunk for chunk in chunks)
    assert [joined(each, i) for each in ([chat], chunks, [text], events) for i in (0, 1)] == [
        ids
    ] * 8
    for each in ([text], events):
        assert [joined(each, i, "prompt_token_ids") for i in range(4)] == [[5, 6], [5, 6], [7], [7]]


@pytest.mark.parametrize("route", ["chat", "plain chat", "completions", "generate"])
def test_an_answer_carries_the_clients_own_id(rig, route):
    answer = post(rig, route, {"request_id": "mine", "max_tokens": 1})
    assert answer.get("id", answer.get("request_id")) == "mine"


def test_min_tokens_raises_the_default_limit_of_a_text_completion(rig):
    assert post(rig, "completions", {"min_tokens": 20})["usage"]["completion_tokens"] == 20


def test_a_kept_stop_token_is_in_the_text(rig):
    asked = {"stop_token_ids": rig.stages.tokenizer.encode(" two"), "no_stop_trim": True}
    with rig.stages.saying("one two three"):
        assert post(rig, "sglang", {"sampling_params": asked})["text"] == "one two"
        (choice,) = post(rig, "chat", asked | {"logprobs": True})["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["one", " two"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {"prompt": "a", "parse_special": False}, "parse_special"),
        ("/tokenize", {"prompt": "a", "enable_thinking": False}, "enable_thinking"),
        ("/tokenize", {"prompt": "a", "tools": [{"function": {"name": "f"}}]}, "tools"),
        ("/tokenize", {"messages": QUESTION, "documents": [{"text": "a"}]}, "documents"),
        ("/detokenize", {"tokens": [1], "skip_special_tokens": True}, "skip_special_tokens"),
    ],
)
def test_the_routes_that_only_tokenise_refuse_what_they_would_drop(rig, path, body, param):
    status, answer, _ = fetch(rig.url + path, body)
    assert status == 400 and answer["error"]["param"] == param


def test_sglang_keeps_what_is_inside_sampling_params_and_what_is_beside_it():
    for inner, outer in [("cache_salt", "extra_key"), ("extra_key", "cache_salt")]:
        split = translated("sglang", {"sampling_params": {inner: "t"}, outer: "k"})
        assert split.cache_salt == translated("chat", {inner: "t", outer: "k"}).cache_salt
    for name, one, other in [
        ("cache_salt", "a", "b"),
        ("extra_key", "a", "b"),
        ("rid", "a", "b"),
        ("priority", 1, 2),
    ]:
        both = {"sampling_params": {name: one}, name: one}
        assert translated("sglang", both) == translated("sglang", {name: one})
        assert name in refused("sglang", both | {name: other}).param


@every_route
def test_another_routes_prompt_or_format_is_refused(route):
    own = {"responses": {"instructions", "text"}, "generate": {"text"}}.get(route, set())
    for name, value in {
        "instructions": "Be French",
        "text": {"format": {"type": "json_object"}},
        "prompt": "b",
        "messages": QUESTION,
        "input": "b",
        "previous_response_id": "resp_1",
        "mcp_servers": [{"name": "docs"}],
    }.items():
        if name not in own | ROUTES[route][2].keys():
            error = refused(route, {name: value})
            assert (error.param, error.code) == (name, "unsupported_parameter")


@every_route
def test_a_schema_is_obeyed_wherever_a_client_puts_it(route):
    schema = {"schema": {"const": 7}}
    for fields in [
        {"output_config": {"format": {"type": "json_schema"} | schema}},
        {"response_format": {"type": "json_object", "json_schema": schema}},
    ]:
        assert translated(route, fields).structured_output.source == {"const": 7}
    blank = {"type": "json_object", "json_schema": {"name": "", "schema": None}}
    assert translated(route, {"response_format": blank}).structured_output.source == {
        "type": "object"
    }
    assert refused(route, {"response_format": blank | {"json_schema": {"properties": {}}}})


@pytest.mark.parametrize("route", CHATS)
def test_an_effort_or_a_budget_alone_reaches_the_template(route):
    def variables(**fields):
        return translated(route, fields).prompt.variables

    # LiteLLM passes Claude Code's output_config on to chat.
    assert variables(output_config={"effort": "high"})["reasoning_effort"] == "high"
    assert variables(thinking={"budget_tokens": 5})["enable_thinking"]
    assert variables(reasoning={"max_tokens": 5})["enable_thinking"]
    assert not variables(thinking={"type": "disabled", "budget_tokens": 5})["enable_thinking"]


@pytest.mark.parametrize("route", CHATS[:3])
def test_an_assistants_calls_and_reasoning_are_read_in_chats_form(route):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    said = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm"}
    history = [*QUESTION, said, *QUESTION]
    request = translated(route, {"input" if route == "responses" else "messages": history})
    read = call | {"function": {"name": "f", "arguments": {"a": 1}}}
    assert request.prompt.messages[1] == said | {"content": "", "tool_calls": [read]}


def test_a_custom_tools_regex_is_read_in_either_routes_form():
    grammar = {"syntax": "regex", "definition": "[0-9]"}
    for form in (grammar, {"grammar": grammar}):
        tool = {"name": "digit", "format": {"type": "grammar"} | form}
        for route, sent in [("chat", {"custom": tool}), ("responses", tool)]:
            (spec,) = translated(route, {"tools": [{"type": "custom"} | sent]}).prompt.tools.specs
            assert spec["function"]["parameters"]["properties"]["input"]["pattern"] == "^(?:[0-9])$"


def after_a_call(route, result, *later):
    """The messages for the template, once a tool has given `result`."""
    answered = {
        "chat": {"role": "tool", "tool_call_id": "1", "content": result},
        "responses": {"type": "function_call_output", "call_id": "1", "output": result},
        "messages": {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}],
        },
    }
    history = [*QUESTION, {"role": "assistant", "content": "Calling."}, answered[route], *later]
    fields = {"input" if route == "responses" else "messages": history}
    return translated(route, fields).prompt.messages[2:]


@pytest.mark.parametrize("route", CHATS[:3])
def test_a_tools_result_reaches_the_model_as_its_text_or_json(route):
    def read(result):
        return after_a_call(route, result)[0]["content"]

    for result in [
        {"temp": 3},
        {"type": "weather", "temp": 3, "id": 7, "status": "completed", "wind": None},
        {"type": "file", "name": "a.txt", "size": 3},
        {"type": "user_profile", "name": "Ann"},
        {"type": "video", "title": "Cats"},
        {"type": ["a"], "gene": "ACGT" * 100},
    ]:
        assert json.loads(read(result)) == json.loads(read([result])) == result
    assert read([1, 2]) == "[1, 2]" and read(["a", {"type": "text", "text": "b"}]) == "a\nb"
    assert read([{"type": "resource", "resource": {"uri": "file:///a", "text": "hi"}}]) == "hi"
    binary = read([{"type": "resource", "resource": {"uri": "file:///a", "blob": "QUJD" * 500}}])
    assert "file:///a" in binary and "QUJD" not in binary
    assert read([{"type": "audio", "data": "QUJD"}]).startswith("[audio omitted")


@pytest.mark.parametrize("route", CHATS[:3])
def test_media_that_follows_a_tools_result_becomes_a_placeholder(route):
    shown = {"role": "user", "content": [{"type": "video_url"}]}
    for later in ([shown], [shown, shown]):
        assert "video_url omitted" in after_a_call(route, "ok", *later)[-1]["content"]
    with pytest.raises(RequestError, match="this model cannot read it"):
        after_a_call(route, "ok", {"role": "assistant", "content": "Done."}, shown)
