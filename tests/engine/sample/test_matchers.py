"""Bad words and thinking budgets depend on an answer's tokens, and on nothing else."""

from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from octavo.engine.sample.bad_words import BadWords
from octavo.engine.sample.structured_output import StructuredOutputManager
from octavo.engine.sample.thinking_budget import ThinkingState
from octavo.engine.sampling_params import ThinkingBudget
from tests.support.engines import NATIVE, VOCABULARY, load, request, run

few = st.integers(0, 2)


class Letters:
    """A vocabulary of single bytes, in which the reasoning's end tag takes several tokens."""

    def __getitem__(self, token):
        return bytes([token]) if token < 128 else b"?"

    def encode(self, text):
        return list(text)


@given(
    st.frozensets(st.lists(few, min_size=1, max_size=4).map(tuple), min_size=1),
    st.lists(few, min_size=4),
    st.lists(few),
)
def test_the_banned_tokens_are_those_of_transformers(sequences, prompt, answer):
    words = BadWords.of(sequences, prompt)
    for token in answer:
        words = words.after(token)
    ban = transformers.NoBadWordsLogitsProcessor([list(sequence) for sequence in sequences])
    logits = ban(torch.tensor([prompt + answer]), torch.zeros(1, 3))[0]
    assert set(words.banned()) == {token for token in range(3) if logits[token] < 0}


@pytest.mark.parametrize(
    ("text", "forced"),
    [
        (b" <t>abc", b""),
        (b" <t>abcd", b"</t>"),
        (b"<t>ab</", b"t>"),
        (b"<t>ab<<", b"/t>"),
        (b"<t></t>abcd", b""),
        (b"a<t>abcd", b""),
        (b"<t>abc\xe2", b""),
        (b"<t>abc\xe2\xe2\xe2\xe2", b"</t>"),
    ],
)
def test_only_what_is_missing_of_the_end_tag_is_forced(text, forced):
    thinking = ThinkingState(ThinkingBudget(4, b"<t>", b"</t>", False), tuple(b"</t>"), False)
    for byte in text:
        thinking = thinking and thinking.after(byte, bytes([byte]))
    assert bytes(thinking.forced() if thinking else ()) == forced


@pytest.mark.skipif(not NATIVE, reason="only the native kernels speculate")
@pytest.mark.parametrize("overlap", [False, True])
def test_speculation_preemption_and_failover_change_no_token(tiny, overlap, monkeypatch):
    monkeypatch.setattr("octavo.engine.startup.build._FREE_ROWS", {"cpu": 200})
    with_matcher = StructuredOutputManager(Letters, VOCABULARY).with_matcher
    options = {
        "logit_bias": dict.fromkeys(b"abc", 30.0),
        "bad_words": frozenset([tuple(b"abc"), tuple(b"cc")]),
        "bad_sequences": frozenset([tuple(b"ba")]),
        "begin_suppress_tokens": frozenset(b"c"),
    }
    budgets = [ThinkingBudget(20 + 5 * n, b"<t>", b"</t>", True) for n in range(4)]
    requests = [
        request(str(n), list(b"ab" * 9), 70, seed=n, thinking_budget=budget, **options)
        for n, budget in enumerate(budgets)
    ]
    plain = load(tiny)
    busy = load(tiny, disable_speculation=False, num_blocks=12, overlap=overlap)
    expected, found = (run(engine, *map(with_matcher, requests)) for engine in (plain, busy))
    assert busy.accepted_tokens and busy.scheduler.preemptions
    for each, budget in zip(requests, budgets, strict=True):
        text = bytes(tokens := expected[each.id].tokens)
        assert found[each.id].tokens == tokens and text.index(b"</t>") == budget.tokens
        assert text.startswith(b"b") and not any(word in text for word in (b"abc", b"cc", b"ba"))
        for cut in 1, budget.tokens, budget.tokens + 2, 60:
            resumed = with_matcher(replace(each, output_tokens=tuple(tokens[:cut])))
            assert run(plain, resumed)[each.id].tokens == tokens[cut:]


def test_a_request_that_uses_none_of_it_has_no_matcher_and_loads_no_vocabulary():
    asked = request("a", [1], suppress_tokens=frozenset([5]))
    assert StructuredOutputManager(pytest.fail, VOCABULARY).with_matcher(asked) is asked
