"""A model's generation_config.json is obeyed as transformers obeys it, or the start fails."""

import json
import shutil

import pytest
import torch
import transformers

from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.errors import StartupError
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.types import GenerationRequest
from tests.support.server import Stages

pytestmark = pytest.mark.anyio
PROMPT, LENGTH = [40, 41, 42], 20


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def folder(wide, tmp_path_factory):
    return shutil.copytree(wide, tmp_path_factory.mktemp("configured") / "model")


@pytest.fixture(scope="module")
async def stages(folder):
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    made = Stages(folder, tokenizer, quantization="none", dtype="float32", overlap=True)
    yield made
    made.loop.stop()


@pytest.fixture(scope="module")
def generate(folder, stages):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def generate(**config):
        options = {"do_sample": False, "max_new_tokens": LENGTH, "tokenizer": stages.tokenizer}
        return model.generate(torch.tensor([PROMPT]), **options | config)[0, len(PROMPT) :].tolist()

    return generate


def start(folder, config, **given):
    (folder / "generation_config.json").write_text(json.dumps(config))
    settings = Settings(model=str(folder), device="cpu", **given)
    return resolve(settings), settings


async def answer(stages, started, **fields):
    request = GenerationRequest(PROMPT, max_tokens=LENGTH, seed=0, **fields)
    async with Pipeline(stages, *started).open([request], False) as generation:
        return (await generation.whole())[0]


CONFIGS = {  # from the tokens of the plain greedy answer
    "suppress_tokens": lambda ids: {"suppress_tokens": ids[:9]},
    "begin_suppress_tokens": lambda ids: {"begin_suppress_tokens": ids[:9]},
    "one bad token": lambda ids: {"bad_words_ids": [ids[3:4]]},
    "bad sequences": lambda ids: {"bad_words_ids": [ids[2:5], ids[8:10]]},
    "a sequence that the prompt begins": lambda ids: {"bad_words_ids": [[*PROMPT[1:], ids[0]]]},
    "a bad end token": lambda ids: {"eos_token_id": ids[4], "bad_words_ids": [ids[4:5]]},
    "a suppressed end token": lambda ids: {"eos_token_id": ids[4], "suppress_tokens": ids[4:6]},
    "min_new_tokens": lambda ids: {"eos_token_id": ids[4], "min_new_tokens": 5},
    "min_new_tokens just met": lambda ids: {"eos_token_id": ids[4], "min_new_tokens": 4},
    "min_length": lambda ids: {"eos_token_id": ids[4], "min_length": len(PROMPT) + 5},
    "min_length just met": lambda ids: {"eos_token_id": ids[4], "min_length": len(PROMPT) + 4},
}


@pytest.mark.parametrize("name", CONFIGS)
async def test_the_answer_is_that_of_transformers(folder, stages, generate, name):
    config = CONFIGS[name](plain := generate())
    found = await answer(stages, start(folder, config), sampling={"temperature": 0})
    assert found.tokens == generate(**config) != plain


async def test_a_request_can_turn_the_models_least_length_off(folder, stages, generate):
    ends = {"eos_token_id": generate()[4]}
    started = start(folder, ends | {"min_new_tokens": 9})
    assert (
        await answer(stages, started, sampling={"temperature": 0}, min_tokens=0)
    ).tokens == generate(**ends)


async def test_without_do_sample_the_answer_is_greedy_until_someone_sets_a_temperature(
    folder, stages, generate
):
    config, greedy = {"do_sample": False, "temperature": 0.9}, generate()
    assert (await answer(stages, start(folder, config), sampling={"top_p": 0.9})).tokens == greedy
    assert (
        await answer(stages, start(folder, config), sampling={"temperature": 1})
    ).tokens != greedy
    for override in {"temperature": 1}, {"do_sample": True}:
        started = start(folder, config, override_generation_config=override)
        assert (await answer(stages, started)).tokens != greedy


@pytest.mark.parametrize("form", [str, lambda stop: ["", stop]], ids=["one", "a list"])
async def test_stop_strings_end_the_answer_beside_the_requests_own(folder, stages, generate, form):
    text = stages.tokenizer.decode(generate())
    stop = text[15:20]
    started = start(folder, {"stop_strings": form(stop)})
    found = await answer(stages, started, sampling={"temperature": 0}, stops=("never",))
    assert found.tokens == generate(stop_strings=stop)
    assert (found.text(), found.finish_reason) == (text.partition(stop)[0], "stop")
    assert (
        await answer(stages, started, sampling={"temperature": 0}, ignore_eos=True)
    ).text() == text


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"typical_p": 0.9, "no_repeat_ngram_size": 3},
        {"sequence_bias": [[[5], 1.0]]},
        {"forced_bos_token_id": 0},
    ],
    ids=str,
)
def test_a_key_that_octavo_lacks_stops_the_start_with_a_flag_that_clears_it(folder, config):
    with pytest.raises(StartupError, match=" and ".join(config)) as caught:
        start(folder, config)
    start(folder, config, override_generation_config=str(caught.value).split("'")[-2])
    with pytest.raises(ValueError, match="octavo lacks it"):
        start(folder, {}, override_generation_config=config)


def test_keys_at_their_neutral_values_start(folder):
    neutral = transformers.GenerationConfig._get_default_generation_params()
    assert neutral.keys() > {"max_length", "num_beams", "typical_p", "length_penalty"}
    start(folder, transformers.GenerationConfig().to_dict())
    start(folder, neutral | {"max_length": 4096, "cache_implementation": "hybrid"})
    start(folder, {"num_beams": 4}, override_generation_config={"num_beams": 1})


@pytest.mark.parametrize("config", [{"suppress_tokens": [-1]}, {"bad_words_ids": [[]]}], ids=str)
def test_a_bad_value_is_named(folder, config):
    with pytest.raises(StartupError, match=f"has a bad {next(iter(config))}"):
        start(folder, config)
