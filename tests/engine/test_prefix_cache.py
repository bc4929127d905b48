"""What the prefix cache shares and evicts."""

from tests.support.scheduler import SchedulerRig


def test_simultaneous_requests_compute_a_shared_prefix_once():
    rig = SchedulerRig(100)
    sequences = [rig.add([*range(40), 100 + i]) for i in range(5)]
    rig.finish()
    assert [sequence.cached for sequence in sequences] == [0, 40, 40, 40, 40]
    assert rig.computed == 45


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = SchedulerRig(6)

    def cached(token):
        sequence = rig.add([token] * 9)
        rig.finish()
        return sequence.cached

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 4]
