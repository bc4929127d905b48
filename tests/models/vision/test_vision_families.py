"""Each family answers about images as transformers does, with the same bits under any load."""

import asyncio
import dataclasses
import json

import pytest
import torch

from octavo.api.protocols.openai.request import ChatBody
from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.engine.sequence import Sequence
from octavo.engine.startup.build import load_engine
from octavo.errors import RequestError
from octavo.frontend.images import ImagePipeline
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.vision.config import VISION_FAMILIES
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.types import EncodeJob
from tests.support.engines import load, logits_of, random_ids, request, run
from tests.support.images import about, draw, inputs_of, save_vision_model
from tests.support.server import ImageEncoders

IMAGES = [draw(1), draw(2, (50, 120)), draw(3, (30, 30))]
MESSAGES = [about(*IMAGES[:2]), {"role": "assistant", "content": "Shapes."}, about(IMAGES[2])]


def settings_of(folder, **given):
    exact = {"quantization": "none", "dtype": "float32", "device": "cpu", "num_blocks": 256}
    return Settings(model=str(folder), **exact | given)


def request_about(settings, messages):
    """Takes messages through production's front end, as far as the engine's request."""

    async def main():
        model = resolve(settings)
        images = ImagePipeline(settings, ImageEncoders(model.vision))
        (asked,) = ChatBody(messages=messages).translate()
        prompt, laid_out = await images.lay_out(asked.prompt, "")
        encoded = PromptTokenizer(load_tokenizer(model.source.folder()), 2048)(EncodeJob(prompt))
        spans = await images.embed(laid_out, encoded.image_starts)
        return dataclasses.replace(request("target", encoded.ids, 5, temperature=0), spans=spans)

    return asyncio.run(main())


def engine_of(settings, **changes):
    return load_engine(resolve(settings).engine_config(settings, **changes))


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model, processor = save_vision_model(folder, request.param)
    return folder, model, processor, request_about(settings_of(folder), MESSAGES)


def test_the_prompt_and_the_logits_match_transformers(family):
    folder, model, processor, asked = family
    inputs = inputs_of(processor, MESSAGES, IMAGES)
    assert asked.prompt == inputs["input_ids"][0].tolist()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(model.generate(**inputs, max_new_tokens=5, **options).logits)
    for kernels in None, "reference":
        engine = engine_of(settings_of(folder, disable_speculation=True), kernels=kernels)
        found, _ = logits_of(engine, asked)
        torch.testing.assert_close(found[: len(expected)], expected, atol=2e-3, rtol=0)


def test_the_bits_are_the_same_in_any_chunks_beside_others_and_from_the_cache(family):
    folder, *_, asked = family
    settings = settings_of(folder, quantization="fp8", dtype="auto", disable_speculation=True)
    alone, _ = logits_of(engine_of(settings), asked)
    for step in 5, 37:
        engine = engine_of(settings, max_num_batched_tokens=step)
        others = request("text", random_ids(23), 30), dataclasses.replace(asked, id="twin")
        assert torch.equal(logits_of(engine, *others, asked)[0], alone)
    # With only its first blocks cached, a prompt goes on from inside an image.
    engine, span = engine_of(settings), asked.spans[0]
    run(engine, asked)
    first = engine.scheduler.pool.find
    kept = {Sequence(asked).block_hash(index, 16) for index in range(span.start // 16 + 1)}
    engine.scheduler.pool.find = lambda key: first(key) if key in kept else None
    assert torch.equal(logits_of(engine, asked)[0], alone)


def test_text_is_answered_as_without_the_vision_encoder(family):
    folder, text = family[0], request("target", random_ids(40), 4)
    settings = settings_of(folder, disable_speculation=True)
    plain = load(folder, quantization="none", dtype="float32")
    assert torch.equal(logits_of(engine_of(settings), text)[0], logits_of(plain, text)[0])


def test_low_detail_never_takes_more_tokens(family):
    folder, large = family[0], draw(4, (700, 600))
    low, high = (
        request_about(settings_of(folder), [about(large, detail=d)]) for d in ("low", "high")
    )
    assert low.spans and len(low.prompt) <= len(high.prompt)


def test_a_model_whose_tower_cannot_be_loaded_says_so_for_each_image(tmp_path):
    save_vision_model(tmp_path, "gemma3")
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=r"image 1 cannot be read.*vision tower.*lacks"):
        request_about(settings_of(tmp_path), [about(draw(0))])


def test_a_model_without_an_image_processor_or_told_so_reads_only_text(tmp_path):
    save_vision_model(tmp_path, "mistral3")
    assert resolve(settings_of(tmp_path)).vision
    assert not resolve(settings_of(tmp_path, language_model_only=True)).vision
    (tmp_path / "preprocessor_config.json").unlink()
    assert not resolve(settings_of(tmp_path)).vision
