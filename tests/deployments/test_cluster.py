"""One cluster's life, under Ray's autoscaler. Each test goes on from the one before."""

import contextlib
import json
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks.cluster.chaos import Chaos, body_of, differing
from octavo.web.recording import read_events
from tests.support.cluster import cluster
from tests.support.engines import eventually, save_tiny
from tests.support.live_server import FRUGAL, PATIENCE, fetch, health
from tests.support.observability import Metrics, Watcher, generators_after
from tests.support.server import save_adapter
from tests.support.streams import Answer, Traffic

BRAKED = "tests.support.slow_graph:build"
SHARED = {"threads": 1, "num_blocks": 2048, "stream_interval_ms": 500, "warmup_batches": []}
SHARED |= {"upscale_delay_s": 3, "downscale_delay_s": 4}
SHORT = {"prompt": "the quick brown fox " * 9, "max_tokens": 2, "seed": 1}


@pytest.fixture(scope="module")
def model(sentencepiece, tmp_path_factory):
    folder = shutil.copytree(sentencepiece, tmp_path_factory.mktemp("models") / "first")
    save_tiny(folder, vocab_size=320)
    return str(folder)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return {"lora_modules": {"tuned": save_adapter(tmp_path_factory.mktemp("adapter"), 72)}}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Its recorder asks the generators all the time, and must neither wake one nor keep one up."""
    return {"record": str(tmp_path_factory.mktemp("events") / "run.jsonl")}


@pytest.fixture(scope="module")
def nodes(model, tuned, recording):
    """With less time to idle, a slow machine takes a new node away before a replica lands on it."""
    with cluster(workers=4, idle_seconds=12, variables=FRUGAL) as made:
        scaling = {"min_replicas": 0, "max_replicas": 2, "max_num_seqs": 12, "ingress_replicas": 2}
        given = SHARED | scaling | tuned | recording
        made.deploy(BRAKED, model=model, routing_policy="manual", **given)
        eventually(made.settled, PATIENCE)
        yield made


@pytest.fixture(scope="module")
def load(nodes):
    """Sixteen streams. Closing `load.heavy` leaves four of them."""
    assert health(nodes.url) == (200, "ok") and fetch(f"{nodes.url}/health_generate")[0] == 200
    assert (
        fetch(f"{nodes.url}/engine/snapshot")[1]["generators"] == [] and Metrics(nodes.url).samples
    )
    time.sleep(2)
    assert nodes.settled() and not nodes.replicas("Generator") and not nodes.workers()
    with contextlib.ExitStack() as stack:
        stack.heavy = stack.enter_context(contextlib.ExitStack())
        stack.few = stack.enter_context(Traffic(nodes.url, 4, one_of_twelve))
        stack.many = stack.heavy.enter_context(Traffic(nodes.url, 12, one_of_twelve))
        yield stack


def one_of_twelve(number):
    return body_of(number % 12)


def wait_for(nodes, count):
    eventually(lambda: len(nodes.replicas("Generator")) == count == len(nodes.workers()), PATIENCE)


def test_load_wakes_a_model_and_takes_it_to_two_generators_on_two_new_nodes(nodes, load):
    wait_for(nodes, 2)
    assert {p.parent() for p in nodes.replicas("Generator").values()} == set(nodes.workers())
    eventually(lambda: all(stats.running for stats in nodes.stats().values()), 60)
    status, report, _ = fetch(f"{nodes.url}/health_generate")
    assert status == 200 and [r["id"] for r in report["replicas"]] == [*nodes.replicas("Generator")]


def test_sticky_keys_and_aborts_do_not_depend_on_the_ingress(nodes, load):
    assert len(nodes.replicas("Ingress")) == 2

    def cached(key):
        body, header = SHORT | {"prompt": [key + 5] * 33}, {"x-smg-routing-key": f"user {key}"}
        answers = [Answer(body).read(nodes.url, header) for _ in range(6)]
        return [answer.usage["prompt_tokens_details"]["cached_tokens"] for answer in answers]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(cached, range(6))) == [[0] + [32] * 5] * 6
        endless = [Answer(SHORT | {"max_tokens": 1900, "ignore_eos": True}) for _ in range(6)]
        for answer in endless:
            pool.submit(answer.read, nodes.url)
        eventually(lambda: all(answer.id for answer in endless), 60)
        for answer in endless:
            assert fetch(f"{nodes.url}/abort/{answer.id}", {})[1] == {"aborted": True}
    assert [answer.finish_reason for answer in endless] == ["abort"] * 6
    counts = [Metrics(nodes.url)("vllm:generation_tokens_total") for _ in range(20)]
    assert counts == sorted(counts) and counts[0] > 0


def test_streams_outlive_a_generator_and_a_node(nodes, load):
    chaos = Chaos(nodes, load.many)
    with Watcher(nodes.url) as watcher:
        first = set(nodes.replicas("Generator"))
        assert set(generators_after(watcher.events)) == first
        chaos.strike("Generator")
        wait_for(nodes, 2)
        both = set(nodes.replicas("Generator"))
        eventually(lambda: set(generators_after(watcher.events)) == both)
    assert {each["replica"] for each in watcher.of("failover")} == first - both
    assert Metrics(nodes.url)("octavo_failovers_total") >= len(watcher.of("failover"))
    chaos.strike("node")
    assert load.few.errors() + load.many.errors() == []
    assert len({mark for answer in load.many.answers for mark in answer.fingerprints}) == 1


def test_less_load_takes_a_generator_and_its_node_away(nodes, load):
    wait_for(nodes, 2)
    load.heavy.close()
    wait_for(nodes, 1)
    assert load.few.errors() + load.many.errors() == []


def test_a_mistaken_redeploy_leaves_the_old_one_serving(nodes, load):
    nodes.deploy(max_replica=2)
    eventually(lambda: nodes.status()["status"] == "DEPLOY_FAILED", PATIENCE)
    assert (
        "unknown setting 'max_replica'; the nearest is 'max_replicas'" in nodes.status()["message"]
    )
    time.sleep(1)
    assert health(nodes.url) == (200, "ok") and not Answer(SHORT).read(nodes.url).error


def test_a_redeploy_to_two_pools_and_two_models_loses_no_stream(
    nodes, load, model, tiny, smol, tuned, recording
):
    other = shutil.copytree(tiny, f"{model}-other")
    for file in smol.glob("tokenizer*"):
        shutil.copy(file, other)
    pools = {"prefill_replicas": "0:1", "decode_replicas": "0:1", "downscale_delay_s": 600}
    gang = {"tensor_parallel_size": 2, "min_replicas": 0}
    models = [
        {"model": model, "served_model_name": "first"} | pools | tuned,
        {"model": other, "served_model_name": "second"} | gang,
    ]
    replaced = Chaos(nodes, load.few).redeploy(
        lambda: nodes.deploy(BRAKED, models=models, **SHARED | recording)
    )
    assert replaced == 5 and load.few.errors() == []


def test_streams_outlive_the_text_stages(nodes, load):
    """While one is down the generators idle. Any earlier, they would be scaled away for it."""
    for victim in ("Tokenizer", "Detokenizer"):
        Chaos(nodes, load.few).strike(victim)
    assert load.few.errors() == []


def test_none_of_that_changed_a_text_and_the_prefill_pool_did_its_part(nodes, load):
    load.close()
    assert differing(nodes.url, load.few.answers + load.many.answers) == []
    (decode,), (prefill,) = (nodes.stats(name).values() for name in ("Generator", "Prefill"))
    assert decode.received_blocks > 100 and prefill.prefilled_tokens > 1000
    assert decode.prefilled_tokens < 16 * decode.admitted  # what is left of a cached prompt


def test_every_ingress_that_there_was_is_in_the_counters_and_the_recording(nodes, load, recording):
    """All were replaced, as were generators, but nothing counted before that is lost."""
    answers = load.few.answers + load.many.answers
    tokens = sum(answer.usage["completion_tokens"] for answer in answers)
    assert Metrics(nodes.url)("vllm:generation_tokens_total") > tokens
    events = list(read_events(Path(recording["record"])))
    ended = [event["payload"]["request"] for event in events if event["type"] == "finish"]
    assert len(ended) == len(set(ended))
    assert sum(answer.id[-32:] in ended for answer in answers) > 0.8 * len(answers)
    assert {each["deployment"] for each in generators_after(events).values()} == {
        "Prefill",
        "Generator",
    }


def test_an_adapter_has_its_own_text_and_takes_none_of_its_bases_blocks(nodes):
    body = {"prompt": [11] * 65, "max_tokens": 20, "seed": 1, "ignore_eos": True}
    (before,) = nodes.stats().values()
    base, tuned = (Answer(body | {"model": name}).read(nodes.url) for name in ("first", "tuned"))
    (after,) = nodes.stats().values()
    assert not (base.error or tuned.error) and base.text != tuned.text
    assert after.received_blocks - before.received_blocks == 2 * 4


def test_a_client_that_leaves_frees_the_prefill_replica(nodes):
    def prefill():
        (stats,) = nodes.stats("Prefill").values()
        return stats

    before = prefill().prefilled_tokens
    body = json.dumps({"prompt": [[seed + 9] * 2000 for seed in range(14)], "stream": True})
    with urllib.request.urlopen(f"{nodes.url}/v1/completions", body.encode()):
        eventually(lambda: prefill().used_blocks)
    eventually(lambda: not prefill().used_blocks and not prefill().waiting, 30)
    assert prefill().prefilled_tokens - before < 13 * 2000


def test_each_model_answers_to_its_name_and_scales_on_its_own(nodes):
    names = [entry["id"] for entry in fetch(f"{nodes.url}/v1/models")[1]["data"]]
    assert names == ["first", "tuned", "second"]
    status, refusal, _ = fetch(f"{nodes.url}/v1/completions", SHORT | {"model": "third"})
    assert status == 404 and "first, tuned, second" in refusal["detail"]
    counts = [
        fetch(f"{nodes.url}/tokenize", SHORT | {"model": m})[1]["count"]
        for m in ("first", "second")
    ]
    assert counts[0] != counts[1] and not nodes.replicas("Generator-second")
    report = fetch(f"{nodes.url}/health_generate")[1]
    assert [(r["model"], r["pool"]) for r in report["replicas"]] == [
        ("first", "prefill"),
        ("first", "decode"),
    ]


def test_a_dead_rank_replaces_its_gang_and_an_idle_gang_leaves_with_its_nodes(nodes):
    body = {"model": "second", "prompt": [7] * 40, "seed": 1, "max_tokens": 100, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        pool.submit((answer := Answer(body)).read, nodes.url)
        eventually(lambda: answer.arrivals or answer.error, PATIENCE)
        (rank,), (leader,) = nodes.titled("ray::Rank"), nodes.titled(":Generator-second")
        assert rank.parent() != leader.parent() and not answer.finish_reason
        rank.kill()
        killed = time.monotonic()
        assert not psutil.wait_procs([leader], 20)[1]
        eventually(lambda: health(nodes.url) == (503, "loading"), 30)
        assert fetch(f"{nodes.url}/health?model=first")[0] == 200
    assert answer.arrivals[-1] > killed and differing(nodes.url, [answer]) == []
    assert len(answer.fingerprints) == 1
    assert fetch(f"{nodes.url}/health?model=second")[1]["runtime"]["ranks"] == 2
    eventually(lambda: len(nodes.workers()) == 2 and not nodes.titled("ray::Rank"), PATIENCE)
