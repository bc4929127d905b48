"""Requests with different cache salts share nothing."""

from dataclasses import replace

import pytest

from octavo.engine.sequence import Sequence
from octavo.routing.routing_table import prefix_hashes, routing_bytes
from tests.support.engines import load, random_ids, request, run

PROMPT = random_ids(100)
# Each pair is an adapter and a salt. Joined without care, some would be equal.
SCOPES = [(None, ""), (None, "a"), ("a", ""), ("a", "b"), ("ab", ""), (None, "None")]
SCOPES += [(None, "\ud83d"), (None, "\ud83e"), (None, "a\0"), ("a', 'b", "")]


def salted(name, salt):
    return replace(request(name, PROMPT), cache_salt=salt)


@pytest.mark.parametrize("together", [False, True])
def test_a_prompt_is_cached_only_for_its_own_salt_and_the_answer_is_the_same(tiny, together):
    engine = load(tiny)
    requests = [salted(str(index), salt) for index, salt in enumerate(["a", "b", "", "b", "a"])]
    outputs = {}
    for batch in [requests] if together else [[each] for each in requests]:
        outputs |= run(engine, *batch)
    assert [outputs[each.id].cached_tokens for each in requests] == [0, 0, 0, 96, 96]
    assert len({tuple(output.tokens) for output in outputs.values()}) == 1


def test_a_request_does_not_wait_for_a_prefix_that_another_salt_computes(tiny):
    engine = load(tiny)
    engine.add(salted("first", "a"))
    engine.add(salted("second", "b"))
    assert [output.id for output in engine.step()] == ["first", "second"]


def test_no_two_scopes_have_a_block_hash_or_a_routing_prefix_in_common():
    requests = [replace(salted("", salt), adapter=adapter) for adapter, salt in SCOPES]
    hashes = [Sequence(each).block_hash(index, 16) for each in requests for index in range(6)]
    marks = [mark for each in requests for mark in prefix_hashes(routing_bytes(each))]
    assert len(set(hashes)) == len(hashes) and len(set(marks)) == len(marks) > len(requests)
