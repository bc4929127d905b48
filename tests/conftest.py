import gc
import importlib.util
import json
import os

import pytest
import torch

# Before anything imports Triton, whose own library functions are made for one mode or the other.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, TokenizersBackend

from octavo.models.loader.source import ModelSource
from tests.support.engines import MODEL, ROOT, save_tiny

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")


def pytest_configure():
    """Left alone, the garbage collector spends a fifth of the time on the libraries' objects."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or nanobind would report what is frozen as leaked


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` runs where the other tests' imports are not installed."""
    others = (
        collection_path.name.startswith("test_")
        and collection_path.parent != ROOT / "tests/kernels/gpu"
    )
    return True if config.option.markexpr == "gpu" and others else None


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the short ones keep every worker busy to the end.

    Beside the cluster run those without Ray: a node that waits too long for a core fails to start.
    """
    beside = ["kernels/gpu/test_compile", "engine/test_batch_invariance", "kernels/gpu/test_engine"]
    beside += ["models/backends/test_transformers", "models/test_decoder", "api/test_fuzz"]
    live = ["deployments/test_octavo_serve", "deployments/test_serve_config", "test_install"]
    names = ["deployments/test_cluster", *beside, *live, "deployments/test_vision_encoder"]
    names += ["deployments/test_updates", "library/test_predictor", "deployments/test_signals"]
    names += ["deployments/test_bad_starts"]
    places = {ROOT / f"tests/{name}.py": place for place, name in enumerate(names)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a small random Llama."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def smol():
    """The folder of the real chat model."""
    return ModelSource(MODEL).pinned().weight_files()[0].parent


@pytest.fixture(scope="session")
def tokenizer(smol):
    return TokenizersBackend.from_pretrained(smol)


@pytest.fixture(scope="session")
def wide(smol, tmp_path_factory):
    """A small random Llama with the real tokenizer, and the tokens that mark calls and thoughts."""
    folder, tokenizer = tmp_path_factory.mktemp("wide"), TokenizersBackend.from_pretrained(smol)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    save_tiny(folder, vocab_size=len(tokenizer) + 4, hidden_size=24, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """The folder of a tokenizer of Llama 2's kind: ▁ for a space, byte fallback, and a BOS."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    text = ["the quick brown fox says hello to the world [INST] <s> </s> user"] * 3
    trained.train_from_iterator(text, trainers.BpeTrainer(vocab_size=45, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    tokenizer = LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(dict.fromkeys(pieces))},
        merges=[tuple(pair) for pair in model["merges"] if "<" not in "".join(pair)],
        add_bos_token=True,
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def rig(wide):
    """The routes over `wide`, unquantised, with the official clients."""
    from tests.support.server import serving

    with serving(wide, quantization="none", dtype="float32") as running:
        yield running
