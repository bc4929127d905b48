"""Incremental detokenization gives transformers' text, and ends it at stop strings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.detokenizer import DecodeJob, DecodeState, decode
from octavo.tokenizer.vocabulary import TokenBytes


@pytest.fixture(scope="module")
def token_bytes(tokenizer):
    return TokenBytes(tokenizer.backend_tokenizer)


def stream(token_bytes, chunks, stops=()):
    """Returns the text of each chunk, and how many tokens it took to reach a stop string."""
    state, pieces, used = DecodeState(), [], 0
    for index, tokens in enumerate(chunks):
        job = DecodeJob(tokens, state, tuple(stops), index == len(chunks) - 1)
        text, state, stopped_after, *_ = decode(token_bytes, job)
        pieces.append(text)
        if stopped_after is not None:
            return pieces, used + stopped_after
        used += len(tokens)
    return pieces, None


def singly(ids):
    return [[token] for token in ids]


any_token = st.integers(0, 49200) | st.integers(0, 260) | st.sampled_from([10813, 116, 243, 24211])


@settings(max_examples=300)
@given(st.lists(st.lists(any_token, max_size=4), min_size=1, max_size=8))
def test_pieces_join_to_the_text_of_transformers(tokenizer, token_bytes, chunks):
    ids = [token for chunk in chunks for token in chunk]
    assert "".join(stream(token_bytes, chunks)[0]) == tokenizer.decode(
        ids, skip_special_tokens=True
    )


def test_a_character_waits_for_its_last_byte_and_no_longer(tokenizer, token_bytes):
    whole = tokenizer.decode([10813, 116, 243])
    assert stream(token_bytes, singly([10813, 116, 243, 24211, 24211]))[0] == [
        whole[:-1],
        "",
        whole[-1],
        "\ufffd",
        "\ufffd",
    ]
    assert stream(token_bytes, singly([10813, 116]))[0] == [whole[:-1], "\ufffd"]


@given(st.text(st.sampled_from("the fox 日本é\n"), min_size=1))
def test_sentencepiece_keeps_its_first_space_and_its_bytes(sentencepiece, text):
    tokenizer = load_tokenizer(sentencepiece)
    ids = tokenizer.encode("hello " + text, add_special_tokens=False)
    assert (
        "".join(stream(TokenBytes(tokenizer.backend_tokenizer), singly(ids))[0]) == " hello " + text
    )


@pytest.mark.parametrize(
    ("stops", "pieces", "used"),
    [
        (["o thr"], ["one", " tw", ""], 3),
        (["w"], ["one", " t"], 2),
        (["two thirds"], ["one", " ", "two three", " four"], None),
        (["four!"], ["one", " two", " three", " four"], None),
        (["ree", " th"], ["one", " two", ""], 3),
    ],
)
def test_no_part_of_a_stop_is_streamed_and_held_text_is_released(
    tokenizer, token_bytes, stops, pieces, used
):
    assert stream(token_bytes, singly(tokenizer.encode("one two three four")), stops) == (
        pieces,
        used,
    )


@settings(max_examples=300)
@given(
    text=st.text("ab é", min_size=1, max_size=30),
    stops=st.lists(st.text("ab é", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stopping_does_not_depend_on_chunking(tokenizer, token_bytes, text, stops):
    ids = tokenizer.encode(text)
    pieces, used = stream(token_bytes, singly(ids), stops)
    assert stream(token_bytes, [ids], stops) == (["".join(pieces)], used)
    seen = tokenizer.decode(ids[:used])
    assert "".join(pieces) == seen[: min((seen.find(s) for s in stops if s in seen), default=None)]
    assert (used is None) == (not any(stop in text for stop in stops))
