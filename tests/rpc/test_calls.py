"""Calls between a real `Server` and `Client`, over loopback."""

import asyncio
import contextlib
import random
import types

import pytest

from octavo.errors import OverloadedError
from octavo.rpc import connection
from octavo.rpc.client import Client
from octavo.rpc.codec import Method
from octavo.rpc.connection import WINDOW_BYTES, RemoteError
from octavo.rpc.server import Server

pytestmark = pytest.mark.anyio

ECHO, FAIL = Method("echo", bytes, bytes), Method("fail", bool, bool)
REPEAT = Method("repeat", tuple[bytes, int], bytes)
WAIT = Method("wait", float, str)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig():
    """A server, a client, and counts of the messages made and the calls that are running."""
    rig = types.SimpleNamespace(server=Server("127.0.0.1"), made=0, running=0)

    async def echo(data):
        return data

    async def fail(refuse):
        raise OverloadedError("busy", code="queue_full") if refuse else KeyError("a bug")

    async def repeat(argument):
        for _ in range(argument[1]):
            rig.made += 1
            yield argument[0]

    async def wait(seconds):
        rig.running += 1
        try:
            return await asyncio.sleep(seconds, "done")
        finally:
            rig.running -= 1

    for method, function in (ECHO, echo), (FAIL, fail), (WAIT, wait):
        rig.server.unary(method, function)
    rig.server.streaming(REPEAT, repeat)
    await rig.server.start()
    rig.client = Client(rig.server.address)
    assert await rig.client.reachable()
    yield rig
    async with asyncio.timeout(10):
        await rig.server.drain()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def through_relay(address, rng=None):
    """Gives a client whose bytes pass a relay, in random pieces. Clearing `open` freezes it."""
    relay = types.SimpleNamespace(open=asyncio.Event(), writers=[])
    relay.open.set()

    async def copy(reader, writer):
        relay.writers.append(writer)
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(rng.choice([1, 7, 3000]) if rng else 1 << 16):
                await relay.open.wait()
                writer.write(data)
                await asyncio.sleep(0)
        writer.close()

    async def join(reader, writer):
        other_reader, other_writer = await asyncio.open_connection(address.host, address.port)
        await asyncio.gather(copy(reader, other_writer), copy(other_reader, writer))

    async with await asyncio.start_server(join, "127.0.0.1", 0) as listener:
        relay.client = Client(address._replace(port=listener.sockets[0].getsockname()[1]))
        assert await relay.client.reachable()
        yield relay
        relay.open.set()
        for writer in relay.writers:
            writer.close()


@pytest.mark.parametrize("seed", range(3))
async def test_concurrent_calls_get_their_own_replies_however_the_bytes_are_cut(rig, seed):
    rng = random.Random(seed)
    async with through_relay(rig.server.address, rng) as relay:

        async def check(data, count):
            assert await relay.client.call(ECHO, data) == data
            assert [each async for each in relay.client.open(REPEAT, (data, count))] == [
                data
            ] * count

        sizes = rng.choices([0, 1, 200, 40_000], k=20)
        await asyncio.gather(*(check(rng.randbytes(size), rng.randrange(9)) for size in sizes))
        assert relay.client.open_calls == 0


async def test_a_refusal_keeps_its_class_and_any_other_failure_ends_only_its_call(rig):
    with pytest.raises(OverloadedError) as refused:
        await rig.client.call(FAIL, True)
    assert refused.value.code == "queue_full"
    for method, argument in (FAIL, False), (FAIL, "no bool"), (Method("other", int, int), 1):
        with pytest.raises(RemoteError):
            await rig.client.call(method, argument)
    assert await rig.client.call(ECHO, b"a") == b"a"


async def test_a_slow_reader_holds_back_its_own_call_and_no_other(rig):
    slow = rig.client.open(REPEAT, (bytes(1024), 2000))
    await until(lambda: rig.made)
    assert await rig.client.call(ECHO, bytes(4 * WINDOW_BYTES)) == bytes(4 * WINDOW_BYTES)
    assert rig.made <= WINDOW_BYTES // 1024 + 1
    assert len([each async for each in slow]) == 2000


async def test_a_caller_that_gives_up_cancels_the_method(rig):
    caller = asyncio.create_task(rig.client.call(WAIT, 60))
    await until(lambda: rig.running)
    caller.cancel()
    await until(lambda: not rig.running)


@pytest.mark.parametrize("fate", ["closed", "frozen"])
async def test_both_ends_give_up_a_lost_connection_and_the_client_makes_another(
    rig, monkeypatch, fate
):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.01)
    async with through_relay(rig.server.address) as relay:
        assert await relay.client.call(WAIT, 0.4) == "done"  # twice what may pass in silence
        caller = asyncio.create_task(relay.client.call(WAIT, 60))
        await until(lambda: rig.running)
        if fate == "frozen":
            relay.open.clear()
        else:
            relay.writers[0].close()
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(caller, 10)
        await until(lambda: not rig.running)
        relay.open.set()
        assert await relay.client.reachable() and await relay.client.call(ECHO, b"a") == b"a"


@pytest.mark.parametrize("wrong", ["client_password", "server_password"])
async def test_a_wrong_password_at_either_end_makes_no_connection(rig, wrong):
    assert not await Client(rig.server.address._replace(**{wrong: "0" * 32})).reachable()


async def test_a_caller_without_the_password_runs_nothing_and_is_told_nothing(rig):
    address, call = rig.server.address, b"wait\0\x3c"
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(b"0" * 32 + connection._HEADER.pack(len(call), connection._OPEN, 0) + call)
    assert await reader.read() == b"" and not rig.running
    writer.close()
    assert address.client_password not in f"{address} {address!r}"


async def test_a_drain_lets_open_calls_finish_and_then_closes_the_port(rig):
    caller = asyncio.create_task(rig.client.call(WAIT, 0.3))
    await until(lambda: rig.running)
    await rig.server.drain()
    assert await caller == "done" and not await Client(rig.server.address).reachable()
