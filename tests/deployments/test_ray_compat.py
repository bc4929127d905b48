"""Each private name and workaround against the installed Ray, so that a change in Ray fails here.

These tests use Ray's own classes, but start no cluster.
"""

import asyncio
import dataclasses
import inspect
import logging
import types
from unittest import mock

import pytest
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._common.utils import import_attr
from ray.serve import context
from ray.serve._private import constants, proxy, replica
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID
from ray.serve._private.controller import ServeController
from ray.serve._private.default_impl import get_request_metadata
from ray.serve._private.deployment_info import DeploymentInfo
from ray.serve._private.deployment_state import DeploymentStateManager
from ray.serve._private.handle_options import DynamicHandleOptions, InitHandleOptions
from ray.serve._private.request_router.common import RequestRoutingContext
from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentBroadcastResponse, DeploymentHandle

from deployments import app, ray_compat
from deployments.proxy.back_pressure import BackPressure
from octavo.tasks import detach


@pytest.fixture
def replica_set_up(monkeypatch):
    """Gives the addresses that gRPC is asked to listen on. It opens no port."""
    addresses = []
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda _, at: addresses.append(at))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    for logger in map(logging.getLogger, ["octavo", "octavo_kernels"]):
        for name in ("handlers", "propagate"):  # so that they are put back
            monkeypatch.setattr(logger, name, getattr(logger, name))
    ray_compat.set_up_replica()
    return addresses


def test_a_replicas_grpc_port_listens_on_the_nodes_address(replica_set_up):
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    replica.add_port_to_grpc_server(None, "[::]:0")
    assert replica_set_up == ["127.0.0.1:0"]


def test_octavos_log_records_reach_serves_logger(replica_set_up, monkeypatch, caplog):
    serve_logger = logging.getLogger(constants.SERVE_LOGGER_NAME)
    monkeypatch.setattr(serve_logger, "handlers", [caplog.handler])
    logging.getLogger("octavo.engine").warning("a warning")
    assert "a warning" in caplog.text


def test_a_response_waits_while_serve_has_not_taken_its_messages():
    sent, taken = [], []

    async def respond(scope, receive, send):
        for number in range(100):
            await send({"type": "http.response.body", "body": b"x"})
            sent.append(number)

    # Serve's own method makes the `send`, and yields what its proxy would be given.
    wrapper = types.SimpleNamespace(
        get_user_method_info=lambda name: None,
        _run_user_code_in_separate_thread=False,
        _call_http_entrypoint=lambda _, *asgi: BackPressure(respond)(*asgi),
    )
    metadata = types.SimpleNamespace(call_method="__call__")

    async def main():
        batches = replica.UserCallableWrapper.call_http_entrypoint(
            wrapper, metadata, None, {"type": "http"}, None
        )
        taken.extend(await anext(batches))
        await asyncio.sleep(0.3)
        assert len(sent) <= 32
        async for batch in batches:
            taken.extend(batch)

    asyncio.run(main())
    assert len(taken) == 100


@pytest.mark.parametrize(
    ("headers", "takes", "status"),
    [([], True, 201), ([], False, 202), ([(b"x-request-timeout-seconds", b"5")], True, 202)],
)
def test_the_proxy_offers_a_request_before_it_calls_the_handle(monkeypatch, headers, takes, status):
    def start(status):
        return {"type": "http.response.start", "status": status, "headers": []}

    async def call_handle(self, **arguments):
        yield start(202)
        yield proxy.ResponseStatus(code="202")

    async def respond(handle, scope, receive):
        async def messages():
            yield start(201)

        assert scope["root_path"] == "/prefix" and handle.deployment_id.name == "Ingress"
        return messages() if takes else None

    monkeypatch.setattr(proxy.HTTPProxy, "send_request_to_replica", call_handle)
    ray_compat.intercept_proxy_requests(respond)
    handle, router = mock.Mock(deployment_id=DeploymentID("Ingress")), mock.Mock()
    router.match_route.return_value = "/prefix", handle, False
    router.match_route_pattern.return_value = "/prefix"
    monkeypatch.setattr(proxy, "RequestIngressMetrics", mock.Mock())
    http_proxy, sent = proxy.HTTPProxy("node", "127.0.0.1", True, router, "proxy"), []
    scope = {"type": "http", "method": "GET", "path": "/prefix/a", "root_path": ""}
    scope["headers"] = [(b"x-request-id", b"1"), *headers]
    asyncio.run(http_proxy(scope, None, mock.AsyncMock(side_effect=sent.append)))
    counted = http_proxy._proxy_metrics.record_request.call_args.kwargs["status_code"]
    assert sent == [start(status)] and counted == str(status)


def test_proxies_run_only_on_nodes_that_have_an_ingress(monkeypatch):
    def state(node, is_ingress):
        info = types.SimpleNamespace(ingress=is_ingress)
        return types.SimpleNamespace(target_info=info, get_active_node_ids=lambda: {node})

    assert "ingress" in inspect.signature(DeploymentInfo).parameters
    original = DeploymentStateManager.get_active_node_ids
    monkeypatch.setattr(DeploymentStateManager, "get_active_node_ids", original)  # to put it back
    import_attr(app.CONTROLLER_ENV["RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"])()
    manager = DeploymentStateManager.__new__(DeploymentStateManager)
    manager._deployment_states = {1: state("front", True), 2: state("gpu", False)}
    controller = mock.Mock(deployment_state_manager=manager, _controller_node_id="head")
    controller.cluster_node_info_cache.get_draining_nodes.return_value = {}
    ServeController._update_proxy_nodes(controller)
    assert controller._proxy_nodes == {"head", "front"}


def test_a_broadcast_keeps_the_answers_that_come_in_time():
    def result(seconds):
        return types.SimpleNamespace(get_async=lambda: asyncio.sleep(seconds, seconds))

    async def main():
        results = asyncio.sleep(0, [result(0), result(60)])
        broadcast = DeploymentBroadcastResponse(results, asyncio.get_running_loop())
        return await ray_compat.answers_within(broadcast, 0.5)

    assert asyncio.run(main()) == [0]
    assert ".get_async()" in inspect.getsource(DeploymentBroadcastResponse.results_async)


@pytest.mark.parametrize("grpc", [True, False])
def test_a_handle_option_selects_the_transport(grpc):
    handle = types.SimpleNamespace(options=dict)
    options = ray_compat.with_transport(handle, grpc=grpc)
    assert options.keys() <= inspect.signature(DeploymentHandle.options).parameters.keys()
    assert DynamicHandleOptions().copy_and_update(**options)._by_reference is not grpc


def test_the_proxys_host_is_read_from_serves_client(monkeypatch):
    client = ServeControllerClient.__new__(ServeControllerClient)
    client._http_config = HTTPOptions(host="127.0.0.2")
    monkeypatch.setattr(context, "_connect", lambda raise_if_no_controller_running: client)
    assert ray_compat.http_host() == "127.0.0.2"


def test_the_head_node_has_the_resource_that_places_an_actor_there():
    assert list(ray_compat.ON_HEAD_NODE) == [HEAD_NODE_RESOURCE_NAME]


def test_a_router_must_still_ask_for_a_pause_between_tries():
    assert dataclasses.asdict(RequestRoutingContext())["should_backoff"] is False


def test_a_detached_task_makes_its_calls_under_a_request_id_of_its_own():
    async def id_of_a_call():
        metadata = get_request_metadata(InitHandleOptions.create(), DynamicHandleOptions())
        return metadata.internal_request_id

    async def main():
        context._serve_request_context.set(context._RequestContext(_internal_request_id="parent"))
        plain = asyncio.create_task(id_of_a_call())
        return await asyncio.gather(plain, detach(id_of_a_call()), detach(id_of_a_call()))

    plain, *detached = asyncio.run(main())
    assert plain == "parent" and len({plain, *detached}) == 3


def test_a_cancelled_call_does_not_pass_for_a_cancelled_caller():
    async def caller(response):
        try:
            await response
        except asyncio.CancelledError:
            return ray_compat.caller_is_cancelled()

    async def main():
        responses = [asyncio.Future(), asyncio.Future()]
        callers = [asyncio.create_task(caller(response)) for response in responses]
        await asyncio.sleep(0)
        responses[0].cancel()
        callers[1].cancel()
        return await asyncio.gather(*callers)

    assert asyncio.run(main()) == [False, True]


def test_serve_reads_every_variable_that_is_set_for_it():
    names = [name for name in app.CONTROLLER_ENV | app._REPLICA_ENV if name.startswith("RAY_")]
    source = inspect.getsource(constants)
    assert names and [name for name in names if f'"{name}"' not in source] == []
