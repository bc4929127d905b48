"""What is packed comes back equal, as the type that the receiver names."""

import dataclasses
import math
import pickle
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.handles.methods import GENERATE
from octavo import errors
from octavo.engine.sampling_params import SamplingParams, ThinkingBudget
from octavo.engine.types import Ack, DraftCount, Logprobs, Output, Request, RoutingHints
from octavo.rpc.codec import differences, from_differences, pack, unpack
from octavo.tokenizer.chat_formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from octavo.tokenizer.types import Conversation, Encoded, EncodeJob, OutputSyntax, Tools
from tests.support.server import as_sent

TEXT = st.text(st.characters(codec=None))  # lone surrogates too
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
ERRORS = [errors.RequestError, *errors.RequestError.__subclasses__()]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(JSON, st.lists(st.integers()))
def test_any_json_of_a_clients_reaches_the_tokenizer_unchanged(value, ids):
    fields = {"value": value, "long": -(10**40), "infinite": math.inf}
    jobs = [EncodeJob(Conversation([fields], Tools([fields]), variables=fields)), EncodeJob(ids)]
    assert repr(as_sent(jobs)) == repr(jobs)


def test_every_chat_format_reaches_the_ingress_unchanged():
    prompts = [
        Encoded([1], syntax=OutputSyntax("open", calls, reasoning, {"f": {None: "text"}}))
        for calls in TOOL_CALL_FORMATS
        for reasoning in REASONING_FORMATS
    ]
    assert repr(as_sent(prompts)) == repr(prompts)


def test_the_choices_of_a_request_send_their_prompt_and_grammar_once_and_share_them_again():
    sampling = SamplingParams(
        5,
        seed=2**64 + 1,
        logit_bias={7: -math.inf},
        bad_words=frozenset({(1, 2)}),
        thinking_budget=ThinkingBudget(3, b"<", b"\xff", True),
    )
    first = Request("a", list(range(50_000)), sampling, grammar="g" * 10**5)
    first = dataclasses.replace(first, route=RoutingHints(b"key", 1), output_tokens=(4,))
    requests = [dataclasses.replace(first, id=str(index)) for index in range(100)]
    requests.append(dataclasses.replace(first, prompt=[1], grammar=None))
    assert len(pack(differences(requests))) < 1.1 * len(pack(first))
    received = as_sent(requests)
    assert received == requests and len({id(each.prompt) for each in received}) == 2


@pytest.mark.parametrize("kind", [kind for kind in ERRORS if kind.__module__ == errors.__name__])
def test_acks_and_outputs_keep_the_class_of_their_error(kind):
    ack = Ack("stream", kind("no", "prompt", "code", (9, 8)))
    logprobs, drafts = (Logprobs(-0.1, [(3, -2.5)]),), {"ngram": DraftCount(2, 1)}
    outputs = [Output("a", [1], 0, "error", "why", kind, logprobs, drafts=drafts)]
    for message in ack, outputs:
        assert repr(unpack(pack(message), GENERATE.reply)) == repr(message)


@pytest.mark.parametrize("packed", [pack([["a", "no list"]]), pack(5), pickle.dumps([])])
def test_what_is_not_of_the_expected_type_is_refused(packed):
    with pytest.raises(ValueError):
        unpack(packed, GENERATE.reply)


def test_a_field_that_a_record_lacks_is_refused():
    assert "code" not in typing.get_type_hints(EncodeJob)
    with pytest.raises(KeyError):
        from_differences(EncodeJob, [{"prompt": "a", "code": 1}])
