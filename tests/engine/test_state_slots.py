"""A recurrent (Mamba) state stays right through batching, aborts, retries and failover."""

from dataclasses import replace

import pytest
import torch

from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.engine.startup.backend_selection import choose_backend
from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from tests.support.engines import KERNELS, load, logits_of, random_ids, request, run
from tests.support.families import logits, save_family

PROMPT = random_ids(70)
TARGET = request("target", PROMPT, 20, temperature=0.8, seed=5)
OTHERS = [request(f"other{i}", random_ids(1 + 9 * i, i + 1), 3 + 4 * i) for i in range(6)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_family(folder, "granite4-h")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return logits_of(load(folder), TARGET)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_another_engine_resumes_with_the_same_logits(folder, kernels, cache):
    settings = {"kernels": kernels, "kv_cache_dtype": cache, "threads": 1}
    expected, output = logits_of(load(folder, **settings), TARGET)
    other = load(folder, max_num_batched_tokens=32, **settings)
    found, rest = logits_of(
        other, OTHERS[2], replace(TARGET, output_tokens=tuple(output.tokens[:8]))
    )
    assert torch.equal(found, expected[8:]) and rest.tokens == output.tokens[8:]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slot_keeps_nothing_of_its_last_request(folder, alone, overlap):
    engine = load(folder, max_num_seqs=2, overlap=overlap)
    assert engine.runtime.state_slots == 2
    engine.add(request("left", PROMPT[::-1], 50))
    engine.step(), engine.step(), engine.abort("left")
    assert torch.equal(logits_of(engine, *OTHERS[:4], TARGET, *OTHERS[4:])[0], alone[0])


def test_no_prefix_is_cached(folder, alone):
    engine = load(folder)
    run(engine, request("earlier", PROMPT))
    found, output = logits_of(engine, TARGET)
    assert torch.equal(found, alone[0])
    assert (output.cached_tokens, engine.runtime.prefix_caching) == (0, False)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("step", [2, 9], ids=["in the prompt", "in the answer"])
def test_a_neighbour_that_fails_after_the_forward_pass_changes_nothing(
    folder, alone, overlap, step
):
    engine = load(folder, max_num_batched_tokens=24, overlap=overlap)
    forward = engine.runner.forward

    def failing(chunks):
        forward(chunks)
        if any(c.sequence.id == "bad" and c.sequence.generated == step for c in chunks):
            raise ValueError("broken")

    engine.runner.forward = failing
    outputs = run(engine, request("bad", [5], 50), TARGET)
    assert outputs["bad"].finish_reason == "error"
    assert outputs["target"].tokens == alone[1].tokens
    assert torch.equal(logits_of(engine, request("bad", [5], 50), TARGET)[0], alone[0])


def test_prompt_logprobs_are_those_of_transformers(tmp_path):
    model = save_family(tmp_path, "granite4-h")
    engine = load(tmp_path, quantization="none", dtype="float32", max_num_seqs=16)
    scored = request("scored", PROMPT, 1, top_logprobs=0, prompt_logprobs=True)
    found = [score.logprob for score in run(engine, *OTHERS, scored)["scored"].prompt_logprobs]
    expected = logits(model, PROMPT).log_softmax(1)[range(69), PROMPT[1:]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


def test_the_slots_are_cut_to_the_memory(folder, alone, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 500_000)
    engine = load(folder, num_blocks=None)
    assert 1 < engine.runtime.state_slots < len(OTHERS)
    assert torch.equal(logits_of(engine, *OTHERS, TARGET)[0], alone[0])


def test_a_recurrent_model_has_neither_kv_transfer_nor_tensor_parallelism(folder):
    config = EngineConfig(ModelSource(str(folder)))
    assert not choose_backend(config).supports_kv_transfer
    with pytest.raises(StartupError, match="tensor_parallel_size must be 1"):
        choose_backend(replace(config, tensor_parallel_size=2))
