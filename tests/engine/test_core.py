"""The engine's steps: sampling, stop conditions, refusals, failures and memory."""

import subprocess
import sys

import psutil
import pytest
import torch

from octavo import machine
from octavo.engine.startup.build import warm_up
from octavo.errors import RequestError, StartupError
from octavo_kernels.reference import ReferenceOps
from tests.support.engines import KERNELS, VOCABULARY, load, random_ids, request, run, save_tiny


def test_greedy_tokens_are_those_of_transformers(tmp_path):
    prompt = random_ids(20)
    generated = save_tiny(tmp_path).generate(
        torch.tensor([prompt]), max_new_tokens=30, eos_token_id=None
    )
    outputs = run(
        load(tmp_path, quantization="none", dtype="float32"),
        request("zero", prompt, 30, temperature=0, top_p=0),
        request("nearly zero", prompt, 30, temperature=1e-9),
        request("top 1", prompt, 30, top_k=1),
        request("top_p 0", prompt, 30, top_p=0),
    )
    assert [output.tokens for output in outputs.values()] == [generated[0, 20:].tolist()] * 4


def test_a_seed_decides_the_tokens_and_any_seed_or_top_k_works(tiny):
    seeds = [0, 1, -1, 2**63, 2**64 + 5]
    requests = [request(str(seed), [4, 5], 20, seed=seed, top_k=10**30) for seed in seeds]
    first, second = run(load(tiny), *requests), run(load(tiny), *reversed(requests))
    assert first == second
    assert len({tuple(output.tokens) for output in first.values()}) == len(seeds)


def test_each_stop_token_stops(tiny):
    engine = load(tiny)
    free = run(engine, request("a", [4], 20))["a"]
    assert (len(free.tokens), free.finish_reason) == (20, "length")
    stopped = run(engine, request("a", [4], 20, stop_token_ids=frozenset(free.tokens[5:7])))["a"]
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[:6], "stop")


@pytest.mark.parametrize(
    ("settings", "longest"), [({"max_model_len": 40}, 40), ({"num_blocks": 2}, 33)]
)
def test_an_answer_ends_with_the_context_and_a_prompt_beyond_it_is_refused(tiny, settings, longest):
    engine = load(tiny, **settings)
    output = run(engine, request("a", random_ids(30), 100))["a"]
    assert (len(output.tokens), output.finish_reason) == (longest - 30, "length")
    with pytest.raises(RequestError, match=f"{longest} tokens.*{longest + 5}") as caught:
        engine.check(request("b", random_ids(longest + 5)))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("prompt", [[], [-1], [VOCABULARY], [2**70]])
def test_ids_that_the_kernels_cannot_take_are_refused(tiny, prompt):
    with pytest.raises(RequestError):
        load(tiny).check(request("a", prompt))


def test_a_poison_request_fails_alone(tiny):
    good = [request(name, random_ids(20, seed), seed=seed) for seed, name in enumerate("ab")]
    engine = load(tiny)
    outputs = run(engine, good[0], request("bad", [3], temperature="hot"), good[1])
    assert outputs.pop("bad").finish_reason == "error"
    assert outputs == run(load(tiny), *good)
    assert engine.scheduler.pool.available == engine.scheduler.pool.size


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_request_that_meets_nan_fails_alone_and_leaves_no_trace(tmp_path, kernels):
    model = save_tiny(tmp_path / "sound")
    model.model.embed_tokens.weight.data[7, 0] = torch.nan
    model.save_pretrained(tmp_path / "broken")
    engine = load(tmp_path / "broken", kernels=kernels, quantization="none")
    good = request("good", [1, 2, 3], 4, temperature=0)
    expected = run(load(tmp_path / "sound", kernels=kernels, quantization="none"), good)
    outputs = run(engine, request("bad", [1, 7, 3] * 9), good)
    assert "not finite" in outputs.pop("bad").error
    assert outputs == run(engine, good) == expected


def test_an_abort_frees_blocks_whether_queued_in_prefill_or_in_decode(tiny):
    engine = load(tiny, max_num_seqs=2, max_num_batched_tokens=16)
    for name, length in [("decode", 2), ("prefill", 100), ("queued", 5)]:
        engine.add(request(name, random_ids(length, length), 50))
    engine.step()
    for name in ["queued", "prefill", "decode"]:
        assert [output.finish_reason for output in engine.abort(name)] == ["abort"]
    assert engine.abort("decode") == []
    assert not engine.busy and engine.scheduler.pool.available == engine.scheduler.pool.size


def test_the_pool_follows_free_memory_and_is_touched_only_when_used(tiny, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**30)
    before = psutil.Process().memory_info().rss
    engine = load(tiny, num_blocks=None, max_num_seqs=2048)
    warm_up(engine, [1, 8, 16])
    pool_bytes = sum(cache.data.nbytes for cache in engine.runner.caches)
    assert 0.49 * 2**30 < pool_bytes <= 0.5 * 2**30
    assert psutil.Process().memory_info().rss - before < 0.2 * pool_bytes


@pytest.mark.parametrize(
    ("op", "advice"),
    [("weight", "weights: set quantization to fp8"), ("cache", "lower gpu_memory_utilization")],
)
def test_running_out_of_memory_at_load_says_what_to_change(tiny, monkeypatch, op, advice):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(ReferenceOps, op, exhausted)
    with pytest.raises(StartupError, match=advice):
        load(tiny, kernels="reference", quantization="none")
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"the weights need.*smaller model"):
        load(tiny)


def test_the_engine_runs_without_ray_pydantic_or_the_extension(tiny):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "transformers", "octavo_kernels._native"]))
from octavo.engine.startup.build import EngineConfig, load_engine, warm_up
from octavo.models.loader.source import ModelSource
engine = load_engine(EngineConfig(ModelSource({str(tiny)!r})))
warm_up(engine, [2])
print(engine.runtime.kernels)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "reference\n", done.stderr
    assert "slow reference ops" in done.stderr
