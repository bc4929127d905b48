"""A server in the tests' own process: production's `ApiServer` and `EngineReplica`, without Ray."""

import asyncio
import contextlib
import functools
import json
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import anthropic
import torch
import uvicorn
from safetensors.torch import save_file

from deployments.handles.methods import DECODE, EMBED_IMAGE, GENERATE, LAY_OUT_IMAGE
from octavo.api.app import ApiServer
from octavo.api.forwarding import HTTP, answer_with, forward
from octavo.api.image_urls import fetch_image
from octavo.config.api_keys import KeyStore
from octavo.config.model_version import first_version
from octavo.config.served_model import resolve, resolve_pooling
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.startup.build import load_engine
from octavo.errors import RequestError
from octavo.frontend.images import ImagePipeline
from octavo.frontend.model_registry import (
    ChatEntry,
    Health,
    ModelRegistry,
    ReplicaCheck,
    pooling_entry,
)
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.updates import Updates
from octavo.library.local_stages import LocalStages
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.observability.metrics_aggregator import MetricsAggregator
from octavo.replica.engine_replica import EngineReplica
from octavo.replica.image_encoder import ImageEncoder
from octavo.replica.model_hashes import ModelHashes, hash_model
from octavo.rpc.client import Client
from octavo.rpc.codec import differences, from_differences, pack, unpack
from octavo.rpc.server import Server
from octavo.tokenizer.detokenizer import IncrementalDetokenizer
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.vocabulary import GrammarVocabulary
from tests.support.engines import eventually, load
from tests.support.live_server import client_of
from tests.support.real_models import MINILM


def minilm():
    """Loads the embedding model as sentence-transformers itself does."""
    from sentence_transformers import SentenceTransformer

    (config,) = resolve_pooling(Settings(embedding_model=MINILM))
    return SentenceTransformer(str(config.weight_files()[""][0].parent), device="cpu")


def save_adapter(folder, width):
    """Saves a LoRA adapter for a `save_tiny` model. It changes the second layer's KV."""
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    layer, seeded = "base_model.model.model.layers.0.mlp.up_proj", torch.Generator().manual_seed(0)
    tensors = {
        f"{layer}.lora_{half}.weight": 0.2 * torch.randn(shape, generator=seeded)
        for half, shape in {"A": (2, width), "B": (150, 2)}.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def as_sent(records):
    """Returns a list of records as the other end of an RPC gets them."""
    return from_differences(type(records[0]), unpack(pack(differences(records))))


async def behind_rpc(app):
    """Returns an ASGI app that reaches `app` as Serve's proxy reaches an ingress."""
    server = Server("127.0.0.1")
    server.duplex(HTTP, answer_with(app))
    await server.start()
    client = Client(server.address)

    async def proxy(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        assert await client.reachable()
        async with contextlib.aclosing(forward(client, scope, receive)) as messages:
            async for message in messages:
                await send(message)
        return None

    return proxy


class Stages:
    """The front end's `Stages` in this process: production's `EngineReplica` and text stages.

    Each message is packed and unpacked, as RPC does.

    Tests stage faults through its attributes. `broken` fails each output stream, `aborts_to_lose`
    drops that many aborts, clearing `started` holds admission, and `given_up` is a failed start.
    """

    stage, commit, update_all = LocalStages.stage, LocalStages.commit, LocalStages.update_all
    reset_prefix_cache = LocalStages.reset_prefix_cache

    def __init__(
        self, folder, tokenizer, context=2048, config=None, prefill=None, settings=None, **engine
    ):
        self.tokenizer, self.context = tokenizer, context
        self.use_template(None)
        self.decoder = IncrementalDetokenizer(tokenizer.backend_tokenizer)
        self.engine = (
            load_engine(config) if config else load(folder, disable_speculation=False, **engine)
        )
        settings = (settings or Settings()).model_copy(update={"stream_interval_ms": 0})
        self.version, adapters = first_version(settings), self.engine.runtime.adapters
        hashes = ModelHashes("setup", "weights", {name: name for name in adapters})
        self.replica = replica = EngineReplica(
            self.engine,
            config or EngineConfig(ModelSource(str(folder))),
            settings,
            lambda: GrammarVocabulary(folder),
            replica_id="only",
            hashes=hash_model(config, self.engine) if settings.update_folders else hashes,
            admit=self.admit,
            on_death=print,
            prefill=prefill,
        )
        self.loop, self.grammars = replica.loop, replica.grammars
        self.output_streams, self.unary_requests = replica.output_streams, replica.unary_requests
        self.aborts_to_lose, self.broken, self.decodes, self.calls = 0, False, 0, 0
        self.given_up, self.started, self.admitted = False, asyncio.Event(), []
        self.started.set()

    def use_template(self, template):
        self.tokenizer_pool = TokenizerPool(PromptTokenizer(self.tokenizer, self.context, template))

    @contextlib.contextmanager
    def saying(self, text):
        """Biases the model to say this text and then end. A grammar can still stop it."""
        runner, ids = self.engine.runner, self.tokenizer.encode(text) + [2] * 99
        forward = runner.forward

        def biased(chunks):
            forward(chunks)
            rows = (each for c in chunks if c.samples for each in (c.sequence, *c.draft))
            for row, sequence in enumerate(rows):
                runner.logits.data[row, ids[min(sequence.generated, len(ids) - 1)]] += 1000

        runner.forward = biased
        try:
            yield
        finally:
            runner.forward = forward

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.admitted[-1].prompt)

    async def admit(self, requests):
        await self.started.wait()
        await asyncio.sleep(0.01)
        self.admitted = requests
        return self.replica.intake.submit([requests])[0]

    async def encode(self, jobs):
        prompts = await self.tokenizer_pool.encode(as_sent(jobs))
        return unpack(pack(prompts)) if isinstance(prompts, RequestError) else as_sent(prompts)

    async def detokenize(self, ids):
        return await self.tokenizer_pool.detokenize(ids)

    async def generate(self, requests):
        self.calls += 1
        messages = self.output_streams.generate("ingress", as_sent(requests))
        try:
            async for message in messages:
                if self.broken:
                    raise ConnectionError
                yield unpack(pack(message), GENERATE.reply)
        finally:
            self.calls -= 1
            await messages.aclose()

    def abort(self, ids):
        self.aborts_to_lose -= 1
        if self.aborts_to_lose < 0:
            self.replica.intake.abort(ids)

    async def decode(self, jobs):
        self.decodes += 1
        _, jobs = unpack(pack(("", jobs)), DECODE.argument)
        return unpack(pack(list(map(self.decoder, jobs))), DECODE.reply)

    async def failed(self, stage):
        return self.given_up


class Probe:
    """The health probe of a `Stages`."""

    def __init__(self, stages):
        self.stages = stages

    async def check(self):
        runtime = self.stages.engine.runtime
        return Health("ok", runtime, ((runtime, self.stages.loop.stats()),))

    async def generate(self):
        return [ReplicaCheck("generator", 0, "only", await self.stages.unary_requests.probe())]


class SingleReplica:
    """The event hub's `Replicas`, for one ingress and one generator."""

    name = "ingress"

    def __init__(self, stages, model="org/wide"):
        self.observer = stages.loop.observer
        self.labels = {"deployment": "Generator", "model": model}

    async def deployments(self):
        up = {"status": "HEALTHY", "replicas": {"RUNNING": 1}}
        return [{"name": "Generator", "kind": "generator", "model": self.labels["model"]} | up]

    async def generators(self, query):
        report = self.observer.report(query)
        return {report.replica: report.labelled(self.labels)}

    async def other_ingresses(self, query):
        return []


class Embedders:
    """The embedding stage and its health probe."""

    def __init__(self, config):
        from octavo.models.pooling.registry import load_pooling_model

        self.model, self.jobs, self.status = load_pooling_model(config), [], "ok"
        self.runner = ThreadPoolExecutor(1)

    async def tokenize(self, job):
        return self.model.tokenize(job)

    async def embed(self, job):
        self.jobs.append(job)
        return (await asyncio.wrap_future(self.runner.submit(self.model.embed, [job])))[0]

    async def failed(self, stage):
        return self.status == "failed"

    async def check(self):
        return Health(self.status)

    async def generate(self):
        return []


class ImageEncoders:
    """The vision encoder stage. Each message is packed and unpacked, as RPC does."""

    def __init__(self, config):
        self.encoder = ImageEncoder(config, "cpu", torch.get_num_threads())

    async def layout(self, job):
        return unpack(pack(await self.encoder.layout(job)), LAY_OUT_IMAGE.reply)

    async def embed(self, job):
        return unpack(pack(await self.encoder.embed(job)), EMBED_IMAGE.reply)

    async def failed(self, stage):
        return False


@contextlib.contextmanager
def serving(folder, keys=(), **given):
    """Serves the model in `folder` on a thread, and gives its URL, clients and `stages`."""
    defaults = {"served_model_name": "org/wide", "device": "cpu", "num_blocks": 256}
    settings = Settings(model=str(folder), **defaults | given)
    listener = socket.create_server(("127.0.0.1", 0))
    rig = types.SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", server=None)
    rig.openai = client_of(rig.url)
    rig.anthropic = anthropic.Anthropic(base_url=rig.url, api_key="-", max_retries=0, timeout=200)

    async def main():
        model = resolve(settings)
        config = model.engine_config(settings)
        files = model.source.folder()
        rig.stages = stages = Stages(
            files, load_tokenizer(files), model.context_length, config, settings=settings
        )
        pooling = []
        for each in resolve_pooling(settings):
            rig.embedders = embedders = Embedders(each)
            pooling.append(pooling_entry(each, settings, embedders, embedders))
        rig.vision = model.vision and ImageEncoders(model.vision)
        fetch = functools.partial(fetch_image, settings.allowed_media_domains)
        pipeline = Pipeline(stages, model, settings, ImagePipeline(settings, rig.vision, fetch))
        aggregator = MetricsAggregator()

        async def post(update):
            return aggregator.post(update)

        async def cancel(name, tenant):
            return api.registry.cancel(name, tenant)

        environ = {"OCTAVO_API_KEY": "\n".join(keys)} if keys else {}
        store = KeyStore(settings.api_key_file, settings.admin_key_file, environ)
        chat = ChatEntry(model, settings, pipeline, Probe(stages), Updates(stages, model, settings))
        replicas = SingleReplica(stages, model.name)
        api = ApiServer(settings, store, ModelRegistry([chat, *pooling]), replicas, post, cancel)
        loop = asyncio.get_running_loop()
        rig.drain = lambda seconds: asyncio.run_coroutine_threadsafe(api.drain(seconds), loop)
        app = await behind_rpc(api.app)
        rig.server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        await rig.server.serve([listener])
        stages.loop.stop()

    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    eventually(lambda: (rig.server and rig.server.started) or not thread.is_alive(), 120)
    assert thread.is_alive(), "the server failed to start"
    try:
        yield rig
        eventually(lambda: rig.stages.loop.idle and not rig.stages.loop.stats().used_blocks)
    finally:
        rig.server.should_exit = True
        thread.join(30)
