"""Unless a schema is strict, an object's keys may come in any order."""

import json
import random

import jsonschema
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from octavo.errors import RequestError
from octavo.tokenizer.chat_formats import HERMES
from octavo.tokenizer.grammar.compiler import GrammarJob, compile_grammar
from octavo.tokenizer.types import OutputSyntax, StructuredOutput, Tools
from tests.support.schemas import SCHEMAS

BYTES = LLTokenizer("byte")
INTEGER, SHORT = {"type": "integer"}, {"type": "string", "maxLength": 2}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": SHORT}}
B_FIRST = {"b": "", "a": 1}


def beside(third, **definitions):
    return {"properties": PAIR["properties"] | {"c": third}, "$defs": definitions}


def grammar_of(schema, strict=False, lenient=False):
    output = StructuredOutput("json", schema, "schema", lenient, strict)
    return compile_grammar(GrammarJob(output, None, HERMES, OutputSyntax()))[0]


def matcher_of(schema, strict=False, lenient=False):
    return LLMatcher(BYTES, grammar_of(schema, strict, lenient), log_level=0)


def accepts(matcher, value):
    matcher = matcher.deep_copy()
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (PAIR, {"b": "x", "a": 1}),
        (PAIR | {"required": ["a", "b"]}, {"b": "x", "a": 1}),
        (PAIR | {"additionalProperties": True}, {"z": [1], "b": "x", "aa": 2, "a": 1}),
        ({"type": "array", "items": PAIR, "maxItems": 2}, [{"b": "", "a": 1}, {}]),
        ({"type": "object", "additionalProperties": PAIR}, {"k": {"b": "", "a": 1}}),
        ({"anyOf": [{"$ref": "#/$defs/p"}, INTEGER], "$defs": {"p": PAIR}}, {"b": "", "a": 1}),
        ({"oneOf": [PAIR, INTEGER]}, {"b": "", "a": 1}),
        ({"allOf": [PAIR, {"properties": {"c": INTEGER}}]}, {"c": 1, "b": "", "a": 1}),
        ({"properties": {"a": INTEGER, "b": {"$ref": "#"}}}, {"b": {"b": {}, "a": 1}, "a": 2}),
        ({"prefixItems": [INTEGER, PAIR], "items": False}, [1, {"b": "", "a": 1}]),
        ({"additionalProperties": PAIR, "maxProperties": 2}, {"k": {"b": "", "a": 1}}),
        (PAIR | {"minProperties": 1, "additionalProperties": False}, {"b": "", "a": 1}),
        (PAIR | {"required": ["a", "b"], "maxProperties": 3}, {"b": "", "a": 1}),
        ({"properties": {"p": PAIR | {"$id": "#/properties/p"}}}, {"p": {"b": "", "a": 1}}),
        ({"items": PAIR, "maxItems": 2**40}, [{"b": "", "a": 1}]),
        ({"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": PAIR}}, {"b": "", "a": 1}),
        ({"properties": {"": INTEGER, "\x7f\n😀": INTEGER}}, {"\x7f\n😀": 1, "": 2}),
        ({"items": [INTEGER, PAIR], "additionalItems": PAIR}, [1, B_FIRST, B_FIRST]),
        ({"allOf": [PAIR | {"additionalProperties": {}}, {"properties": {"c": {}}}]}, B_FIRST),
        (beside({"type": "string", "enum": []}), B_FIRST),
        (beside({"$ref": "#/$defs/d"}, d=True), B_FIRST),
        (beside({"anyOf": [{"enum": []}, PAIR]}), {"c": B_FIRST}),
        (beside({"$ref": "#p"}, d=PAIR | {"$anchor": "p"}), {"c": B_FIRST, "a": 1}),
        (beside({"$ref": "#/$defs/d/anyOf/1"}, d={"anyOf": [SHORT, PAIR]}), {"c": B_FIRST}),
        (beside({"$ref": "urn:p"}, d=PAIR | {"$id": "urn:p"}), {"c": B_FIRST}),
        (beside({"$ref": "urn:r#/$defs/d"}, d=PAIR) | {"$id": "urn:r"}, {"c": B_FIRST}),
        (
            beside({"$id": "urn:c", "items": {"$ref": "#/$defs/d"}, "$defs": {"d": PAIR}}, d=SHORT),
            {"c": [B_FIRST]},
        ),
        ({"properties": {f"k{n}": INTEGER for n in range(70)}}, {"k69": 1, "k3": 1, "k0": 1}),
    ],
)
def test_a_later_key_may_come_first(schema, value):
    assert accepts(matcher_of(schema), value)


def ring(count):
    """Each definition has a part that is left to llguidance, and that needs all the others."""
    references = [{"$ref": f"#/$defs/D{n}"} for n in range(count)]
    keyed = [{"type": "object", "patternProperties": {"^x": dict(other)}} for other in references]
    definitions = {
        f"D{n}": {"type": "object", "properties": {f"a{n}": {"type": "string"}, "k": keyed[n - 1]}}
        for n in range(count)
    }
    return {"properties": {f"p{n}": references[n] for n in range(count)}, "$defs": definitions}


def test_a_schema_that_is_too_much_work_keeps_its_order_and_spoils_no_other_tool():
    specs = [
        {"function": {"name": n, "parameters": s}} for n, s in {"f": ring(80), "g": PAIR}.items()
    ]
    grammar = compile_grammar(GrammarJob(None, Tools(specs), HERMES, OutputSyntax()))[0]
    assert len(grammar) < 2 * len(json.dumps(specs))
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    for name, arguments in ("f", {"p1": {"a1": "x"}}), ("g", B_FIRST):
        call = json.dumps({"name": name, "arguments": arguments})
        assert accepts(matcher, f"<tool_call>\n{call}\n</tool_call>")


def test_rules_that_are_too_many_for_llguidance_give_way_to_the_schemas_order(monkeypatch):
    monkeypatch.setattr("octavo.tokenizer.grammar.key_order._MAX_STEPS", 10**9)
    matcher = matcher_of(ring(80))
    assert accepts(matcher, {"p0": {}, "p1": {}}) and not accepts(matcher, {"p1": {}, "p0": {}})


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("count", [45, 100])
def test_a_union_of_many_wide_objects_can_be_followed(count, nested):
    values = [{f"k{n + key}": 1 for key in range(30)} for n in range(count)]
    branches = [
        {"type": "object", "properties": {key: {"const": 1} for key in v}, "required": [*v]}
        for v in values
    ]
    if nested:
        branches, values = [{"properties": {"x": b}} for b in branches], [{"x": values[0]}]
    matcher = matcher_of({"anyOf": branches})
    assert accepts(matcher, values[0])
    assert accepts(matcher, reversed_keys(values[0])) == (count == 45)


ONLY_A = {"type": "object", "properties": {"a": INTEGER}}
NEEDS_B = {"type": "object", "properties": {"b": INTEGER}, "required": ["b"]}
IF_A_THEN_B = {"if": {"required": ["a"]}, "then": NEEDS_B}


@pytest.mark.parametrize(
    "inner",
    [
        ONLY_A | {"allOf": [IF_A_THEN_B]},
        ONLY_A | IF_A_THEN_B,
        ONLY_A | {"if": {"required": ["z"]}, "else": NEEDS_B},
        ONLY_A | {"unevaluatedProperties": INTEGER},
        ONLY_A | {"dependentRequired": {"a": ["b"]}},
        ONLY_A | {"dependentSchemas": {"a": NEEDS_B}},
        ONLY_A | {"dependencies": {"a": ["b"]}},
        ONLY_A | {"propertyNames": {"enum": ["a", "b"]}},
        ONLY_A | {"const": {"a": 1, "b": 2}},
        {"allOf": [ONLY_A]},
        {"anyOf": [ONLY_A], "dependentRequired": {"a": ["b"]}},
        {"anyOf": [ONLY_A], "$ref": "#/$defs/b"},
    ],
)
def test_an_object_takes_keys_that_another_part_of_the_schema_may_name(inner):
    schema, value = {"properties": {"x": inner}, "$defs": {"b": NEEDS_B}}, {"x": {"a": 1, "b": 2}}
    jsonschema.validate(value, schema)
    assert accepts(matcher_of(schema, lenient=True), value)


@pytest.mark.parametrize(
    "outer",
    [
        {"if": True, "then": {"properties": {"x": NEEDS_B}}},
        {"patternProperties": {"^x": NEEDS_B}},
    ],
)
def test_an_object_takes_keys_that_its_parent_names(outer):
    matcher = matcher_of({"properties": {"x": ONLY_A}} | outer, lenient=True)
    assert accepts(matcher, {"x": {"a": 1, "b": 2}})


@pytest.mark.parametrize("more", [{}, {"unevaluatedProperties": False}, {"not": {"type": "null"}}])
def test_an_object_whose_keys_are_all_listed_takes_no_others(more):
    matcher = matcher_of(ONLY_A | more, lenient=True)
    assert accepts(matcher, {"a": 1}) and not accepts(matcher, {"a": 1, "b": 2})


def test_a_key_that_nothing_asks_for_waits_for_the_required_ones():
    matcher = matcher_of({"allOf": [ONLY_A, NEEDS_B]})
    assert accepts(matcher, {"b": 1, "z": 2, "a": 3}) and not accepts(matcher, {"z": 2, "b": 1})
    assert accepts(matcher_of(NEEDS_B | {"additionalProperties": True}), {"z": 2, "b": 1})


def test_no_key_comes_twice_and_none_that_is_required_is_left_out():
    matcher = matcher_of(PAIR | {"required": ["b"], "additionalProperties": True})
    assert accepts(matcher, {"b": ""})
    for text in ('{"a": 1}', "{}", '{"b": "", "b": ""}', '{"b": "", "a": "x"}', '{"b": "", }'):
        assert not accepts(matcher, text)


def test_an_optional_key_that_nothing_fits_spoils_no_schema():
    never = {"type": "integer", "minimum": 2, "maximum": 1}
    assert accepts(matcher_of({"properties": {"a": never, "b": INTEGER}}), {"b": 1})


@pytest.mark.parametrize("count", [63, 64, 200])
@pytest.mark.parametrize("step", [1, 7, 1000], ids=["all required", "some", "one"])
def test_many_keys_come_once_each_and_the_grammar_grows_in_step(count, step):
    keys = [f"k{n}" for n in range(count)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys[::-step]}
    assert len(grammar_of(schema)) < 250 * count
    matcher, order = matcher_of(schema), keys[50::-1] + keys[51:]

    def fits(written):
        return accepts(matcher, "{" + ", ".join(f'"{key}": 1' for key in written) + "}")

    assert fits(order) and fits(keys[51:] + keys[:51])
    for key in keys[0], keys[-8], keys[-2], keys[-1]:
        assert not fits([*order, key])
        assert fits(other for other in order if other != key) == (key not in schema["required"])


KEYS = st.sampled_from(["a", "ab", 'q"', "é"])
SCALARS = st.sampled_from([INTEGER, SHORT, {"enum": [1, "1"]}, {"type": "null"}, False])


def holders(inner):
    counts, some = st.integers(0, 3), st.lists(inner, min_size=1, max_size=2)
    objects = st.fixed_dictionaries(
        {"type": st.sampled_from(["object", ["object", "null"]])},
        optional={
            "properties": st.dictionaries(KEYS, inner),
            "required": st.lists(KEYS, unique=True, max_size=2),
            "additionalProperties": inner,
        },
    )
    counted = st.builds(
        lambda node, more: node | more,
        objects,
        st.fixed_dictionaries(
            {},
            optional={
                "minProperties": st.integers(0, 1),
                "maxProperties": counts,
                "patternProperties": st.just({"^z": SHORT}),
            },
        ),
    )
    arrays = st.fixed_dictionaries(
        {"type": st.just("array"), "items": inner},
        optional={"prefixItems": some, "minItems": counts, "maxItems": counts},
    )
    joined = st.fixed_dictionaries({"allOf": st.lists(counted | arrays, min_size=1, max_size=2)})
    return objects | counted | arrays | joined | st.fixed_dictionaries({"anyOf": some})


def random_walk(matcher, draw):
    """A whole answer, or None if it runs on."""
    text = b""
    while not (matcher.is_accepting() and text) and len(text) < 150:
        mask = matcher.compute_logit_bias()
        allowed = [byte for byte in range(256) if mask[byte]]
        weights = [300 if b in b'"]}' else 100 if b in b",a" else 1 for b in allowed]
        (byte,) = draw.choices(allowed, weights)
        assert matcher.consume_token(byte)
        text += bytes([byte])
    return text if matcher.is_accepting() else None


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return list(map(reversed_keys, value)) if isinstance(value, list) else value


@settings(max_examples=60, phases=[Phase.generate])
@given(st.recursive(SCALARS, holders, max_leaves=6))
def test_whatever_the_grammar_lets_through_fits_the_schema(inner):
    schema, draw = {"type": "object", "properties": {"a": inner, "b": PAIR}}, random.Random(0)
    try:
        matcher_of(schema, strict=True)
    except RequestError:
        return
    start = matcher_of(schema)
    for _ in range(5):
        if text := random_walk(start.deep_copy(), draw):
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("name", SCHEMAS)
def test_what_a_strict_grammar_takes_is_taken_with_its_keys_reversed(name):
    strict, free = matcher_of(SCHEMAS[name], strict=True), matcher_of(SCHEMAS[name])
    draw = random.Random(0)
    for text in filter(None, (random_walk(strict.deep_copy(), draw) for _ in range(8))):
        value = json.loads(text)
        if accepts(strict, value) and "allOf" not in SCHEMAS[name]:  # whose unlisted keys wait
            assert accepts(free, value) and accepts(free, reversed_keys(value))
