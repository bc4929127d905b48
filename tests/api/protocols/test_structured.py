"""Structured output. The model is random, so only the grammar can make its answers right."""

import json
import re
import signal
import threading

import jsonschema
import openai
import pytest

from octavo.engine.sample.structured_output import StructuredOutputManager
from octavo.tokenizer.vocabulary import GrammarVocabulary
from tests.support.engines import eventually
from tests.support.live_server import QUESTION
from tests.support.schemas import SCHEMAS

GBNF = 'root ::= item ("," item)?\nitem ::= "x" | [0-9]'
LARK = 'start: ITEM ("," ITEM)?\nITEM: "x" | /[0-9]/'


def choices(rig, n=4, **extra):
    extra = {"max_tokens": 300, "seed": 0} | extra
    return rig.openai.chat.completions.create(
        model="", messages=QUESTION, n=n, extra_body=extra
    ).choices


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_answer_that_ends_validates(rig, name):
    closers = rig.stages.tokenizer.encode('"') + [rig.stages.tokenizer.encode(c)[0] for c in ",]}"]
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[name]}}
    found = choices(rig, response_format=form, logit_bias=dict.fromkeys(closers, 10))
    ended = [choice.message.content for choice in found if choice.finish_reason == "stop"]
    assert len(ended) >= 3
    for text in ended:
        jsonschema.validate(json.loads(text), SCHEMAS[name])


@pytest.mark.parametrize(
    "more", [{}, {"multipleOf": 6, "exclusiveMinimum": 0}, {"maximum": -5}, {"minimum": -1e308}]
)
def test_an_integer_cannot_run_on(rig, more):
    schema, endless = {"type": "integer"} | more, {2: -100}
    for choice in choices(rig, guided_json=schema, logit_bias=endless):
        jsonschema.validate(number := json.loads(choice.message.content), schema)
        assert choice.finish_reason == "stop" and abs(number) < 2**63


def test_json_cannot_run_on_in_white_space(rig):
    spaces = dict.fromkeys([rig.stages.tokenizer.encode(space)[0] for space in " \n\t"], 100)
    for choice in choices(rig, guided_json='{"const": {"a": [1, 2]}}', logit_bias=spaces):
        assert choice.message.content == '{"a": [1, 2]}'


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_regex": r"^\d{3}/(a|é)$"}, r"[0-9]{3}/(a|é)"),
        ({"structured_outputs": {"regex": "a|bc"}}, "a|bc"),
        ({"guided_choice": ["yes", 'n"o', "<|im_end|>", "日本"]}, r'yes|n"o|<\|im_end\|>|日本'),
        ({"structured_outputs": {"choice": ["", "a"]}}, "a?"),
        ({"guided_grammar": GBNF}, r"[x\d](,[x\d])?"),
        ({"structured_outputs": {"grammar": LARK}}, r"[x\d](,[x\d])?"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_regex": "ab", "min_tokens": 50}, "ab"),
        ({"guided_regex": "(a,){1,20}", "min_tokens": 30, "logit_bias": {2: 100}}, "(a,){15,}"),
        ({"guided_regex": "a{1,9}", "ignore_eos": True, "logit_bias": {2: 100}}, "a{9}"),
    ],
)
def test_each_of_vllms_structured_output_fields_is_enforced(rig, extra, pattern):
    for choice in choices(rig, 8, **extra):
        assert choice.finish_reason == "stop" and re.fullmatch(pattern, choice.message.content)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("guided_json", {"type": "colour"}, "colour"),
        ("guided_json", {"$ref": "#/nowhere"}, "nowhere"),
        ("guided_json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("guided_regex", "(", "regex"),
        ("guided_grammar", "root ::= missing", "missing"),
        ("guided_choice", ["\x04"], "grammar"),
    ],
)
def test_a_bad_grammar_is_a_400_before_the_stream(rig, field, value, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        rig.openai.completions.create(model="", prompt="a", stream=True, extra_body={field: value})
    assert caught.value.param == field


def test_a_grammar_that_fails_midway_fails_alone_and_as_the_clients_mistake(rig):
    with pytest.raises(openai.BadRequestError, match="grammar"):
        choices(rig, guided_regex="[ab]\x04")  # no token spells that byte
    assert choices(rig, 1, guided_regex="a")[0].message.content == "a"


def test_a_grammar_that_takes_too_long_to_compile_or_to_follow_is_given_up(rig, monkeypatch):
    monkeypatch.setattr("octavo.tokenizer.grammar.workers.CPU_SECONDS", 0.3)
    chain = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(5000))
    with pytest.raises(openai.BadRequestError, match="too complex to compile"):
        choices(rig, guided_grammar=f'root ::= r0\n{chain}r5000 ::= "b"')
    monkeypatch.setattr("octavo.engine.sample.structured_output._SPARE_SECONDS", 0.05)
    with pytest.raises(openai.BadRequestError, match="too slow to follow"):
        choices(rig, 1, guided_grammar="start: x\nx: x x | /(.|\\n)/", ignore_eos=True)


def test_a_frozen_compiler_is_ended_and_the_next_try_works(rig, monkeypatch):
    rig.stages.use_template(None)  # so that it has only one worker
    choices(rig, 1, guided_regex="a")
    idle = rig.stages.tokenizer_pool._grammars._idle
    worker = idle.get()
    worker.send_signal(signal.SIGSTOP)
    idle.put(worker)
    with monkeypatch.context() as patch, pytest.raises(openai.APIStatusError, match="stalled"):
        patch.setattr("octavo.tokenizer.grammar.workers._WALL_SECONDS", 0.1)
        choices(rig, 1, guided_regex="b")
    assert choices(rig, 1, guided_regex="b")[0].message.content == "b"


def test_others_are_answered_while_a_grammar_compiles(rig, monkeypatch):
    gate, entered, matched = (
        threading.Event(),
        threading.Event(),
        StructuredOutputManager.with_matcher,
    )

    in_time = []

    def slowly(self, request):
        if "slow" in request.grammar:
            entered.set()
            in_time.append(gate.wait(20))
        return matched(self, request)

    monkeypatch.setattr(StructuredOutputManager, "with_matcher", slowly)
    slow = threading.Thread(target=choices, args=[rig, 1], kwargs={"guided_regex": "slow"})
    slow.start()
    eventually(entered.is_set)
    assert choices(rig, 1, guided_regex="quick")[0].message.content == "quick"
    gate.set()
    slow.join()
    assert in_time == [True]


@pytest.mark.parametrize("text", ["fox says", " the fox", '{"a": "日本"}', "</s>"])
def test_forced_text_is_tokenized_exactly_with_sentencepiece(sentencepiece, text):
    vocabulary = GrammarVocabulary(sentencepiece)
    ids = vocabulary.encode(text.encode())
    assert b"".join(vocabulary[token] for token in ids) == text.encode()
    assert "fox" not in text or len(ids) < len(text)
