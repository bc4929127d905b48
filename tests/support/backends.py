"""For the tests of models that transformers or ONNX Runtime runs."""

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.startup.build import load_engine
from octavo.models.loader.source import ModelSource
from tests.support.engines import logits_of, random_ids, relative_error, request

PROMPT = random_ids(45)


def engine_of(folder, trust=False, onnx_file=None, **settings):
    source = ModelSource(str(folder), trust_remote_code=trust, onnx_file=onnx_file)
    usual = {"num_blocks": 256, "threads": 1, "quantization": "none"}
    return load_engine(EngineConfig(source, **usual | settings))


def torch_logits(model, ids, keep):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -keep:].float()


def neighbours(*lengths, tokens=9):
    return [request(str(n), random_ids(n, n), tokens + n % 7) for n in lengths]


def error_of(model, engine, *others):
    """Of each of twelve tokens' logits, beside the model's own on the whole text."""
    logits, output = logits_of(engine, *others, request("target", PROMPT, 12))
    return relative_error(logits, torch_logits(model, PROMPT + output.tokens[:-1], 12), 1)


def assert_matches(model, engine, *others, tolerance=1e-4):
    assert error_of(model, engine, *others).max() < tolerance
