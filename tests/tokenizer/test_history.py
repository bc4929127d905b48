"""Every message reaches the model, whatever its chat template drops or refuses."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.types import Conversation, EncodeJob, Tools
from tests.support.chat_templates import FAMILIES, PICKY, TOOLS

TEMPLATES = PICKY | {name: FAMILIES[name].template for name in ("llama 3", "mistral nemo")}
# System, user, assistant, an empty answer, a call, text with a call, parallel calls, a result.
histories = st.lists(st.sampled_from(["s", "u", "a", "e", "ct", "xt", "ptt", "c", "t"]), min_size=1)


@pytest.fixture(scope="module", params=TEMPLATES)
def render(tokenizer, request):
    encode = PromptTokenizer(tokenizer, 8192, TEMPLATES[request.param])

    def render(messages, tools):
        conversation = Conversation(messages, Tools(TOOLS) if tools else None)
        return tokenizer.decode(encode(EncodeJob(conversation)).ids)

    return render


def history(letters):
    """Returns the messages that the letters stand for, and the texts in them."""
    messages, texts = [], []

    def text():
        texts.append(f"text {len(texts)};")
        return texts[-1]

    for place, letter in enumerate(letters):
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        messages.append(message := {"role": role, "content": "" if letter in "ecp" else text()})
        if letter in "cxp":
            count = 2 if letter == "p" else 1
            calls = [{"name": "weather", "arguments": {"city": text()}} for _ in range(count)]
            message["tool_calls"] = [
                {"id": f"call_{place}", "type": "function", "function": call} for call in calls
            ]
        elif letter == "t":
            message["tool_call_id"] = f"call_{place - 1}"
    return messages, texts


@given(histories, st.booleans())
@example(["suasu"], True)
@example(["ssuu"], False)
@example(["sucts"], True)
@example(["utu"], False)
def test_each_text_comes_once_and_in_order_and_the_tools_are_shown(render, parts, tools):
    messages, texts = history("".join(parts))
    prompt = render(messages, tools)
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=prompt.index) == texts
    assert ("The forecast." in prompt) == tools


@pytest.mark.parametrize(
    ("name", "letters"),
    [
        ("smollm3", "suauctau"),
        ("r1 distil", "suauu"),
        ("qwen3.5", "suuxtau"),
        ("gemma 2", "uau"),
        ("text or calls", "susptt"),
    ],
)
def test_a_history_that_the_template_takes_is_not_rewritten(tokenizer, name, letters):
    messages, _ = history(letters)
    expected = tokenizer.apply_chat_template(
        messages, chat_template=PICKY[name], add_generation_prompt=True
    )
    encode = PromptTokenizer(tokenizer, 8192, PICKY[name])
    assert encode(EncodeJob(Conversation(messages))).ids == expected.input_ids
