"""Scaling, failover and redeploys on one cluster under Ray's autoscaler.

The tests share the cluster, since it takes minutes to bring up. Each names through a fixture the
application and the load that it starts from, and the fixture changes only what differs. So they
pass in any order, and are fastest in this one.
"""

import contextlib
import itertools
import json
import secrets
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from octavo.web.recording import read_events
from tests.support.chaos import Chaos, changed_answers, chaos_request
from tests.support.cluster import cluster
from tests.support.engines import eventually, save_tiny
from tests.support.live_server import FRUGAL, PATIENCE, fetch, health
from tests.support.observability import Metrics, Watcher, generators_after
from tests.support.server import save_adapter
from tests.support.streams import Answer, Traffic

SLOW_GRAPH = "tests.support.slow_graph:build"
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
def applications(model, tiny, smol, tuned, recording):
    """The `args` of the two applications that the tests deploy."""
    scaling = {"min_replicas": 0, "max_replicas": 2, "max_num_seqs": 12, "ingress_replicas": 2}
    other = shutil.copytree(tiny, f"{model}-other")
    for file in smol.glob("tokenizer*"):
        shutil.copy(file, other)
    pools = {"prefill_replicas": "0:1", "decode_replicas": "0:1", "downscale_delay_s": 600}
    sharded = {"tensor_parallel_size": 2, "min_replicas": 0}
    models = [
        {"model": model, "served_model_name": "first"} | pools | tuned,
        {"model": other, "served_model_name": "second"} | sharded,
    ]
    common = SHARED | recording
    return {
        "one pool": common | {"model": model, "routing_policy": "manual"} | scaling | tuned,
        "two pools": common | {"models": models},
    }


@pytest.fixture(scope="module")
def nodes():
    """With less time to idle, a slow machine takes a new node away before a replica lands on it."""
    with cluster(workers=4, idle_seconds=12, variables=FRUGAL) as made:
        yield made


class Load:
    """What is deployed on the cluster, and the streams that are kept going against it.

    Four streams are `few`, and twelve more are `many`. Each holds its latest `Traffic`.
    """

    def __init__(self, nodes, applications):
        self._nodes, self._applications = nodes, applications
        self._traffic, self._running, self._compared = [], {}, 0
        self._batch_waits = itertools.count(3)
        self.few = self.many = self.deployed = None

    @property
    def answers(self):
        """Those of every stream so far."""
        return [answer for traffic in self._traffic for answer in traffic.answers]

    def deploy(self, name):
        """Deploys with a setting that differs each time, so that every replica is replaced.

        After a failed build, Ray 2.61 stops autoscaling any deployment that comes back unchanged.
        """
        args = self._applications[name] | {"batch_wait_ms": next(self._batch_waits)}
        self._nodes.deploy(SLOW_GRAPH, **args)
        self.deployed = name

    def set(self, application, few=False, many=False):
        """Has this application deployed, and just these streams going."""
        if self.deployed != application:
            self.stop("many", "few")
            self.deploy(application)
            eventually(lambda: self._nodes.status()["status"] != "DEPLOY_FAILED", PATIENCE)
            eventually(self._nodes.settled, PATIENCE)
        for name, streams, wanted in ("few", 4, few), ("many", 12, many):
            if not wanted:
                self.stop(name)
            elif name not in self._running:
                self._running[name] = stack = contextlib.ExitStack()
                traffic = stack.enter_context(Traffic(self._nodes.url, streams, one_of_twelve))
                self._traffic.append(traffic)
                setattr(self, name, traffic)

    def stop(self, *names):
        """Lets these streams finish their current answers."""
        for name in names:
            if stack := self._running.pop(name, None):
                stack.close()

    def changed_answers(self):
        """Stops the streams. Returns the answers, if any are new, that an idle server disputes."""
        self.stop("many", "few")
        compared, self._compared = self._compared, len(self.answers)
        return changed_answers(self._nodes.url, self.answers) if self._compared > compared else []


@pytest.fixture(scope="module")
def load(nodes, applications):
    """At the end, no stream of any test may have a changed text."""
    yield (made := Load(nodes, applications))
    assert made.changed_answers() == []


@pytest.fixture
def scaled_to_zero(nodes, load):
    load.set("one pool")
    wait_for(nodes, 0)
    eventually(nodes.settled, PATIENCE)


@pytest.fixture
def two_busy_generators(nodes, load):
    load.set("one pool", few=True, many=True)
    wait_for(nodes, 2)
    eventually(lambda: all(stats.running for stats in nodes.stats().values()), 60)


@pytest.fixture
def one_busy_generator(nodes, load):
    keep_one_generator_busy(nodes, load)


@pytest.fixture(scope="module")
def replaced(nodes, load):
    """Redeploys from one pool to two. Gives the count of replaced replicas, and the traffic."""
    if load.deployed != "a mistake":  # which leaves just that, with the old replicas serving
        keep_one_generator_busy(nodes, load)
    count = Chaos(nodes, load.few).redeploy(lambda: load.deploy("two pools"))
    return count, load.few


@pytest.fixture
def busy_pools(nodes, load):
    load.set("two pools", few=True)
    eventually(lambda: sum(bool(answer.usage) for answer in load.few.answers) >= 12, PATIENCE)


@pytest.fixture
def idle_pools(nodes, load):
    """One prefill and one decode replica, with no request. A new prompt wakes both."""
    load.set("two pools")
    assert not Answer(SHORT | {"prompt": secrets.token_hex(20)}).read(nodes.url).error
    eventually(nodes.settled, PATIENCE)


def keep_one_generator_busy(nodes, load):
    load.set("one pool", few=True)
    wait_for(nodes, 1)
    eventually(nodes.settled, PATIENCE)


def one_of_twelve(number):
    return chaos_request(number % 12)


def wait_for(nodes, count):
    eventually(lambda: len(nodes.replicas("Generator")) == count == len(nodes.workers()), PATIENCE)


def test_load_wakes_a_model_and_takes_it_to_two_generators_on_two_new_nodes(
    nodes, load, scaled_to_zero
):
    assert health(nodes.url) == (200, "ok") and fetch(f"{nodes.url}/health_generate")[0] == 200
    assert (
        fetch(f"{nodes.url}/engine/snapshot")[1]["generators"] == [] and Metrics(nodes.url).samples
    )
    time.sleep(2)
    assert nodes.settled() and not nodes.replicas("Generator") and not nodes.workers()
    load.set("one pool", few=True, many=True)
    wait_for(nodes, 2)
    assert {p.parent() for p in nodes.replicas("Generator").values()} == set(nodes.workers())
    assert len(nodes.titled("ProxyActor")) == 1  # the head's: a GPU node has none
    eventually(lambda: all(stats.running for stats in nodes.stats().values()), 60)
    status, report, _ = fetch(f"{nodes.url}/health_generate")
    assert status == 200 and [r["id"] for r in report["replicas"]] == [*nodes.replicas("Generator")]


def test_sticky_keys_and_aborts_do_not_depend_on_the_ingress(nodes, two_busy_generators):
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


def test_streams_outlive_a_generator_and_a_node(nodes, load, two_busy_generators):
    chaos = Chaos(nodes, load.many)
    with Watcher(nodes.url) as watcher:
        first = set(nodes.replicas("Generator"))
        assert set(generators_after(watcher.events)) == first
        chaos.kill("Generator")
        wait_for(nodes, 2)
        both = set(nodes.replicas("Generator"))
        eventually(lambda: set(generators_after(watcher.events)) == both)
    assert {each["replica"] for each in watcher.of("failover")} == first - both
    assert Metrics(nodes.url)("octavo_failovers_total") >= len(watcher.of("failover"))
    chaos.kill("node")
    assert load.few.errors() + load.many.errors() == []
    assert len({mark for answer in load.many.answers for mark in answer.fingerprints}) == 1


def test_less_load_takes_a_generator_and_its_node_away(nodes, load, two_busy_generators):
    load.stop("many")
    wait_for(nodes, 1)
    assert load.few.errors() + load.many.errors() == []


def test_a_mistaken_redeploy_leaves_the_old_one_serving(nodes, load, one_busy_generator):
    nodes.deploy(max_replica=2)
    load.deployed = "a mistake"
    eventually(lambda: nodes.status()["status"] == "DEPLOY_FAILED", PATIENCE)
    assert (
        "unknown setting 'max_replica'; the nearest is 'max_replicas'" in nodes.status()["message"]
    )
    time.sleep(1)
    assert health(nodes.url) == (200, "ok") and not Answer(SHORT).read(nodes.url).error


def test_a_redeploy_to_two_pools_and_two_models_loses_no_stream(replaced):
    count, traffic = replaced
    assert count == 5 and traffic.errors() == []


def test_streams_outlive_the_text_stages(nodes, load, busy_pools):
    """While one is down the generators idle, so this uses the pools that are slow to scale down."""
    for victim in ("Tokenizer", "Detokenizer"):
        Chaos(nodes, load.few).kill(victim)
    assert load.few.errors() == []


def test_no_stream_has_a_changed_text_and_the_prefill_pool_does_its_part(nodes, load, busy_pools):
    assert load.changed_answers() == []
    (decode,), (prefill,) = (nodes.stats(name).values() for name in ("Generator", "Prefill"))
    assert decode.received_blocks > 100 and prefill.prefilled_tokens > 1000
    assert decode.prefilled_tokens < 16 * decode.admitted  # what is left of a cached prompt


def test_every_ingress_that_there_was_is_in_the_counters_and_the_recording(
    nodes, load, replaced, idle_pools, recording
):
    """All were replaced, as were generators, but nothing counted before that is lost."""
    assert load.changed_answers() == []
    answers = load.answers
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


def test_an_adapter_has_its_own_text_and_takes_none_of_its_bases_blocks(nodes, idle_pools):
    body = {"prompt": [11] * 65, "max_tokens": 20, "seed": 1, "ignore_eos": True}
    (before,) = nodes.stats().values()
    base, tuned = (Answer(body | {"model": name}).read(nodes.url) for name in ("first", "tuned"))
    (after,) = nodes.stats().values()
    assert not (base.error or tuned.error) and base.text != tuned.text
    assert after.received_blocks - before.received_blocks == 2 * 4


def test_a_client_that_leaves_frees_the_prefill_replica(nodes, idle_pools):
    def prefill():
        (stats,) = nodes.stats("Prefill").values()
        return stats

    before = prefill().prefilled_tokens
    body = json.dumps({"prompt": [[seed + 20] * 2000 for seed in range(14)], "stream": True})
    with urllib.request.urlopen(f"{nodes.url}/v1/completions", body.encode()):
        eventually(lambda: prefill().used_blocks)
    eventually(lambda: not prefill().used_blocks and not prefill().waiting, 30)
    assert prefill().prefilled_tokens - before < 13 * 2000


def test_each_model_answers_to_its_name_and_scales_on_its_own(nodes, idle_pools):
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


@pytest.mark.slow
def test_a_dead_rank_replaces_its_group_and_an_idle_group_leaves_with_its_nodes(nodes, idle_pools):
    body = {"model": "second", "prompt": [7] * 40, "seed": 1, "max_tokens": 100, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        pool.submit((answer := Answer(body)).read, nodes.url)
        eventually(lambda: answer.arrivals or answer.error, PATIENCE)
        (rank,), (leader,) = (
            nodes.titled("ray::TensorParallelWorker"),
            nodes.titled(":Generator-second"),
        )
        assert rank.parent() != leader.parent() and not answer.finish_reason
        rank.kill()
        killed = time.monotonic()
        assert not psutil.wait_procs([leader], 20)[1]
        eventually(lambda: health(nodes.url) == (503, "loading"), 30)
        assert fetch(f"{nodes.url}/health?model=first")[0] == 200
    assert answer.arrivals[-1] > killed and changed_answers(nodes.url, [answer]) == []
    assert len(answer.fingerprints) == 1
    assert fetch(f"{nodes.url}/health?model=second")[1]["runtime"]["ranks"] == 2
    eventually(
        lambda: len(nodes.workers()) == 2 and not nodes.titled("ray::TensorParallelWorker"),
        PATIENCE,
    )
