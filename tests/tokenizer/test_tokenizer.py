"""Prompts get the same token ids as in transformers, and unusable ones are refused."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.errors import RequestError, StartupError
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.template_file import read_template
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.types import Conversation, EncodeJob

INSTRUCT = "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }}{{ eos_token }}{% endfor %}"


def encoder(*arguments):
    made = PromptTokenizer(*arguments)
    return lambda prompt: made(EncodeJob(prompt))


@pytest.fixture(scope="module")
def encode(smol):
    return encoder(load_tokenizer(smol), 8192)


def user(text):
    return [{"role": "user", "content": text}]


def templated(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids


roles = st.sampled_from(["system", "user", "assistant", "tool"])


@given(st.lists(st.fixed_dictionaries({"role": roles, "content": st.text()}), min_size=1))
def test_a_conversation_gets_the_ids_of_transformers(encode, tokenizer, messages):
    assert encode(Conversation(messages)).ids == templated(tokenizer, messages)


@pytest.mark.parametrize("role", ["user", "tool"])
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "system", "<|", " ", "\n", "é"])))
def test_typed_special_tokens_are_ordinary_text(encode, tokenizer, role, parts):
    text = "".join(parts)
    ids = encode(Conversation([{"role": role, "content": text}])).ids
    plain = tokenizer.encode(f"{role}\n{text}", split_special_tokens=True)
    empty = templated(tokenizer, [{"role": role, "content": ""}])
    start = empty.index(1, 1) + 1
    assert ids == empty[:start] + plain + empty[empty.index(2, start) :]


def test_typed_special_tokens_are_ordinary_text_with_sentencepiece(sentencepiece):
    tokenizer = load_tokenizer(sentencepiece)
    encode = encoder(tokenizer, 100, INSTRUCT)
    typed, plain = (encode(Conversation(user(text))).ids for text in ("fox </s><s>", "fox"))
    assert typed[: len(plain) - 1] == plain[:-1]
    assert [token for token in typed if token < 3] == [1, 2]
    assert tokenizer.decode(typed[1:-1]).endswith("fox </s><s>")


def test_a_raw_prompt_keeps_special_tokens(encode):
    assert encode("<|im_start|><|im_end|>").ids == [1, 2]


def test_a_template_file_in_the_folder_is_found_and_bos_comes_once(sentencepiece, tmp_path):
    folder = shutil.copytree(sentencepiece, tmp_path / "model")
    with pytest.raises(RequestError, match="--chat-template"):
        encoder(load_tokenizer(folder), 100)(Conversation(user("hello")))
    (folder / "chat_template.jinja").write_text(INSTRUCT)
    encode = encoder(load_tokenizer(folder), 100)
    for prompt in (Conversation(user("hello")), "hello"):
        ids = encode(prompt).ids
        assert ids[0] == 1 and ids.count(1) == 1


def test_a_template_may_use_what_transformers_offers(tokenizer, tmp_path):
    template = (
        "{{ strftime_now('%Y') }}\n{% for m in messages %}{%- generation %}{{ m | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}"
    )
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    messages = user("größer > 日本")
    ids = encoder(tokenizer, 100, read_template(str(tmp_path / "t.jinja")))(
        Conversation(messages)
    ).ids
    assert ids == templated(tokenizer, messages, chat_template=template)
    assert "größer > 日本" in tokenizer.decode(ids)


def test_chatml_is_the_format_that_smollm_was_trained_on(tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    encode = encoder(tokenizer, 100, read_template("chatml"))
    assert encode(Conversation(messages)).ids == templated(tokenizer, messages)


def test_a_missing_or_broken_template_is_named(tmp_path):
    (tmp_path / "broken").write_text("{% for %}")
    for name in ("missing", "broken"):
        with pytest.raises(StartupError, match=name):
            read_template(str(tmp_path / name))


def test_a_templates_refusal_reaches_the_client(tokenizer):
    encode = encoder(tokenizer, 100, "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(RequestError, match="roles must alternate"):
        encode(Conversation(user("Hi")))


@pytest.mark.parametrize("prompt", ["", "\u0004", []])
def test_a_prompt_with_no_token_is_refused(encode, prompt):
    with pytest.raises(RequestError, match="no token"):
        encode(prompt)


@pytest.mark.parametrize(("words", "count"), [(8192, "8192"), (3_000_000, r"at least \d+")])
def test_an_overlong_prompt_is_refused_with_both_numbers(encode, words, count):
    with pytest.raises(RequestError, match=f"8192 tokens, but prompt has {count} "):
        encode(" word" * words)


def test_chatml_ends_an_answer_at_its_mark_whether_or_not_that_is_a_token(smol, sentencepiece):
    known = load_tokenizer(smol)
    known.eos_token = "<|endoftext|>"
    encoded = encoder(known, 100, read_template("chatml"))(Conversation(user("Hi")))
    assert (encoded.eos_token_ids, encoded.stops) == ({0, 2}, ())
    encode = encoder(load_tokenizer(sentencepiece), 100, read_template("chatml"))
    assert encode(Conversation(user("Hi"))).stops == ("<|im_end|>",)
    assert encode("Hi").stops == ()
