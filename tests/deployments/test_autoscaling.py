"""The load that replicas report, and the number of replicas that it asks for."""

import time
import types

import pytest

from deployments.autoscaling import CpuLoad, by_reported_load


def replicas_for(reported, queued=0):
    context = types.SimpleNamespace(
        aggregated_metrics=reported,
        running_replicas=[name for loads in reported.values() for name in loads],
        total_queued_requests=queued,
        config=types.SimpleNamespace(target_ongoing_requests=10),
    )
    return by_reported_load(context)[0]


def test_the_largest_load_decides_and_queued_calls_count_only_while_none_is_reported():
    assert replicas_for({"requests": {"a": 0.6, "b": 0.6}, "kv": {"a": 1.1, "b": 1.0}}) == 3
    assert replicas_for({"cpu": {"a": 0.02}}, queued=500) == 1
    assert [replicas_for({}, queued) for queued in (0, 1, 25)] == [0, 1, 3]


def test_a_process_that_uses_a_whole_core_asks_for_a_second_replica(monkeypatch):
    for name in ("process_time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: 100)
    load = CpuLoad()
    for name in ("process_time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: 102)
    assert replicas_for({"cpu": {"a": load()["cpu"]}}) == 2
    monkeypatch.setattr(time, "monotonic", lambda: 104)
    assert load() == {"cpu": pytest.approx(0)}
