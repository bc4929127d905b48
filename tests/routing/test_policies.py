"""The routing policies and the routing table."""

import asyncio
import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.engine.types import RoutingHints
from octavo.routing import routing_table
from octavo.routing.policies import LocalRoutingTable, Policy, read_route
from octavo.routing.routing_table import UNIT_BYTES, RoutingTable, prefix_hashes


class Caller:
    """Each request that it places stays in its replica's load."""

    def __init__(self, policy, replicas="abc", table=None):
        self.replicas, self.loads = list(replicas), collections.Counter()
        self.policy = Policy(policy, table or LocalRoutingTable(4), self.loads.__getitem__)

    def __call__(self, prompt=b"", usable=None, **headers):
        route = read_route({f"x-smg-{k.replace('_', '-')}": str(v) for k, v in headers.items()})
        choice = self.policy.choose(self.replicas, usable or self.replicas, route, lambda: prompt)
        self.loads[chosen := asyncio.run(choice)] += 1
        return chosen


def text(seed, units):
    return random.Random(seed).randbytes(units * UNIT_BYTES)


def test_round_robin_takes_turns_whatever_the_load():
    place = Caller("round_robin")
    place.loads["a"] = 99
    turns = "".join(place(routing_key="same") for _ in range(9))
    assert turns in "abc" * 4


@pytest.mark.parametrize("policy", ["manual", "consistent_hashing", "cache_aware"])
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"routing_key": " "},
        {"target_worker": "-1"},
        {"target_worker": 2},
        {"target_worker": "9" * 5000},
    ],
    ids=range(5),
)
def test_with_no_usable_header_load_decides(policy, headers):
    place = Caller(policy, "ab")
    place.loads["a"] = 5
    assert [place(**headers) for _ in range(5)] == ["b"] * 5


def test_a_key_sticks_for_every_caller_until_its_replica_is_gone():
    table = LocalRoutingTable(4)
    one, other = Caller("manual", "ab", table), Caller("manual", "abcd", table)
    first = [one(routing_key=key) for key in range(20)]
    assert first.count("a") == 10 and [other(routing_key=key) for key in range(20)] == first
    key = first.index("a")
    assert other(routing_key=key, usable=["c"]) == "c" and other(routing_key=key) == "a"
    other.replicas.remove("a")
    moved = other(routing_key=key)
    other.replicas.append("a")
    assert moved != "a" and other(routing_key=key) == moved


def test_hashing_follows_an_index_and_moves_only_the_keys_that_it_must():
    three, four = Caller("consistent_hashing"), Caller("consistent_hashing", "abcd")
    assert [three(target_worker=index, routing_key="k") for index in range(3)] == ["a", "b", "c"]
    assert three(target_worker=3, routing_key="k") == three(routing_key="k")
    moves = [(three(routing_key=key), four(routing_key=key)) for key in range(400)]
    assert all(after in (before, "d") for before, after in moves) and 70 < four.loads["d"] < 130


def test_the_longest_prefix_wins_until_its_replica_is_overloaded():
    place, system = Caller("cache_aware", "ab"), text(0, 2)
    chats = [system + text(seed, 20) for seed in range(1, 9)]
    homes = list(map(place, chats))
    assert 2 <= homes.count("a") <= 6  # a short shared opening does not gather them all
    assert [place(chat + text(9, 5)) for chat in chats] == homes
    place.loads.clear()
    burst = [place(chats[0]) for _ in range(100)]
    assert set(burst[:14]) == {homes[0]} and burst.count(homes[0]) < 60


@given(st.integers(0, 3000), st.integers(0, 3000))
def test_a_shared_prefix_is_found_to_within_a_sixth(shared, rest):
    known, table = prefix_hashes(text(1, shared) + text(2, rest)), RoutingTable(1)
    table.record(list(known), "a")
    asked = prefix_hashes(text(1, shared) + text(3, rest))
    found = asked.get(table.longest(list(asked)).get("a"), 0)
    assert shared * 6 / 7 <= found <= shared and len(known) < 60


def test_the_tables_are_bounded_and_keep_what_is_in_use(monkeypatch):
    monkeypatch.setattr(routing_table, "MAX_KEYS", 10)
    monkeypatch.setattr(routing_table, "PREFIXES_PER_REPLICA", 10)
    table = RoutingTable(1)
    for number in range(100):
        table.claim(bytes([number]), "a", "ab")
        assert table.claim(b"busy", "b" if number else "a", "ab") == "a"
        table.record([-1, number], "a")
    assert [table.claim(bytes([n]), "b", "ab") for n in (99, 90)] == ["a", "b"]
    assert [table.longest([mark]) for mark in (-1, 99, 90)] == [{"a": -1}, {"a": 99}, {}]
    assert (
        len(read_route({"x-smg-routing-key": "k" * 60000}).key) == 16
        and read_route({}) == RoutingHints()
    )
