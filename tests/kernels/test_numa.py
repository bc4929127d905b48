"""Placing the CPU kernels' threads, on NUMA layouts that the tests write."""

import os
from pathlib import Path

import pytest

import octavo_kernels
from octavo_kernels import numa
from tests.support.engines import NATIVE

THREADS = Path("/proc/self/task")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(*nodes):
        """Each node is a list of cores, and each core a tuple of CPUs."""
        for index, cores in enumerate(nodes):
            for cpu, core in [(cpu, each) for each in cores for cpu in each]:
                (folder := tmp_path / f"node{index}/cpu{cpu}/topology").mkdir(parents=True)
                (folder / "thread_siblings_list").write_text(",".join(map(str, core)))
        monkeypatch.setattr(numa, "NODES", tmp_path)

    return write


@pytest.mark.parametrize(
    ("allowed", "threads", "expected"),
    [
        (range(8), 4, [[0, 1, 4, 5]] * 2 + [[2, 3, 6, 7]] * 2),
        (range(8), 2, [[]] * 2),
        ([0, 1, 4, 5], 4, [[]] * 4),
        ([0, 1, 2], 3, [[0, 1], [0, 1], [2]]),
    ],
)
def test_threads_are_bound_only_if_they_need_several_nodes(
    machine, monkeypatch, allowed, threads, expected
):
    machine([(0, 4), (1, 5)], [(2, 6), (3, 7)], [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert numa.cpus_of_threads(threads) == expected


@pytest.mark.skipif(not NATIVE or not THREADS.is_dir(), reason="needs Linux")
def test_a_worker_runs_on_its_node(machine):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    machine([(min(allowed),)], [(max(allowed),)])
    before = set(THREADS.iterdir())
    ops = octavo_kernels.create("cpu", 2, NATIVE[0])
    (worker,) = set(THREADS.iterdir()) - before
    assert os.sched_getaffinity(int(worker.name)) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed
    del ops
