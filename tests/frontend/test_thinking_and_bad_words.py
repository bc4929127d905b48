"""A request's thinking budget and bad words, from the tokenizer to the parsed answer."""

import json

import pytest

from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.errors import RequestError
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.types import GenerationRequest
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.types import Conversation, StructuredOutput, Tools
from tests.support.chat_templates import FAMILIES, TOOLS
from tests.support.live_server import QUESTION
from tests.support.server import Stages

pytestmark = pytest.mark.anyio
CHAT, OPENED = Conversation(QUESTION), Conversation(QUESTION, variables={"eager": True})
WORDS = "one two three four five six"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def stages(wide):
    made = Stages(wide, load_tokenizer(wide))
    made.use_template(FAMILIES["hermes"].template)
    yield made
    made.loop.stop()


@pytest.fixture(scope="module")
def answer(wide, stages):
    settings = Settings(model=str(wide), device="cpu")
    model = resolve(settings)

    async def answer(said, prompt=CHAT, **fields):
        request = GenerationRequest(prompt, max_tokens=60, seed=0, **fields)
        with stages.saying(said):
            async with Pipeline(stages, model, settings).open([request], False) as generation:
                return (await generation.whole())[0]

    return answer


@pytest.mark.parametrize(("prompt", "opening"), [(CHAT, "\n<think>"), (OPENED, "")])
@pytest.mark.parametrize("budget", [0, 1, 3])
async def test_the_thought_is_closed_at_the_budget_and_the_answer_goes_on(
    answer, prompt, opening, budget
):
    found, words = await answer(opening + WORDS, prompt, thinking_budget=budget), WORDS.split()
    assert found.text("reasoning").split() == words[:budget]
    assert found.text().split() == words[budget + 1 :]  # the tag took one word's place
    assert found.finish_reason == "stop"


@pytest.mark.parametrize(
    "said", [WORDS, f"<think>a b</think>{WORDS}", f"<think>a</think>{WORDS}", f"On <think>{WORDS}"]
)
async def test_an_answer_that_thinks_little_or_not_at_all_is_unchanged(answer, said):
    assert (await answer(said, thinking_budget=2)).tokens == (await answer(said)).tokens


@pytest.mark.parametrize("shape", [None, StructuredOutput("regex", "[a-z ]+", "regex")])
async def test_a_character_is_finished_before_the_thought_is_closed(answer, stages, shape):
    assert len(stages.tokenizer.encode("龘")) > 1
    found = await answer("<think>龘龘龘", thinking_budget=1, structured_output=shape)
    assert found.text("reasoning") == "龘"


async def test_a_shape_or_a_forced_call_follows_the_closed_thought(answer):
    shape = StructuredOutput("json", {"enum": [{"a": 1}]}, "schema")
    found = await answer(f"<think>{WORDS}", thinking_budget=2, structured_output=shape)
    assert (found.text("reasoning"), json.loads(found.text())) == ("one two", {"a": 1})
    forced = Conversation(QUESTION, Tools(TOOLS[1:], required=True, parallel=False))
    found = await answer(f"<think>{WORDS}", forced, thinking_budget=2)
    assert (found.text("reasoning"), found.text("call")) == ("one two", "clock")


async def test_a_text_prompt_may_open_the_thought(answer):
    found = await answer(WORDS, "Count. <think>\n", thinking_budget=4)
    assert found.text() == "one two three four</think> six"


@pytest.mark.parametrize("word", ["one", "two", " two", "two three", "three four five"])
async def test_the_token_that_would_complete_a_bad_word_never_comes(answer, word):
    before = WORDS.partition(word.split()[-1])[0].rstrip()
    text = (await answer(WORDS, bad_words=(word,))).text()
    assert word.strip() not in text and text.startswith(before) and text.endswith("six")


async def test_a_bad_word_is_only_banned_whole_and_within_the_answer(answer):
    words = "two four", "zero one"
    assert (await answer(f" {WORDS}", "zero", bad_words=words)).text() == f" {WORDS}"
    with pytest.raises(RequestError, match="bad_words"):
        await answer(WORDS, bad_words=("\x04",))


async def test_bad_words_hold_as_far_as_a_grammar_leaves_a_choice(answer, stages):
    shape = StructuredOutput("regex", "one (two|2)", "regex")
    assert (await answer(WORDS, structured_output=shape)).text() == "one two"
    found = await answer(WORDS, structured_output=shape, bad_words=("two",))
    assert found.finish_reason == "stop" and stages.tokenizer.encode(" two")[0] not in found.tokens
    only = StructuredOutput("choice", ["a"], "choice")
    assert (await answer("a", "A letter:", structured_output=only, bad_words=("a",))).text() == "a"
