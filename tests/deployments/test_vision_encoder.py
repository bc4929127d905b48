"""The real SmolVLM under `octavo serve`, and where the graph puts a vision encoder."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments import app
from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from tests.support.images import about, draw, greedy_answer, load_smolvlm, save_vision_model
from tests.support.live_server import BIN, Process, client_of, fetch
from tests.support.real_models import MS_MARCO, SMOLVLM
from tests.support.waiting import free_port


@pytest.mark.slow
def test_answers_are_transformers_and_outlive_the_encoder_and_the_generator():
    port, images = free_port(), [draw(1, (400, 300)), draw(2, (300, 400))]
    first, second = ([about(each, text="Describe this image.", detail="low")] for each in images)
    client = client_of(f"http://127.0.0.1:{port}")
    asked = {"model": "any", "temperature": 0}
    long = asked | {"max_tokens": 150, "extra_body": {"ignore_eos": True}}

    def answer(messages, **options):
        return (
            client.chat.completions.create(messages=messages, **options).choices[0].message.content
        )

    with Process(
        BIN / "octavo", "serve", SMOLVLM, "--quantization", "none", "--port", port
    ) as server:
        reference = load_smolvlm()
        expected = [
            greedy_answer(*reference, messages, [image], 12, do_image_splitting=False)
            for messages, image in zip((first, second), images, strict=True)
        ]
        server.wait_for("octavo is ready")
        whole = answer(first, **long)
        assert whole.startswith(expected[0])

        stream = iter(client.chat.completions.create(messages=first, stream=True, **long))
        text = next(filter(None, (chunk.choices[0].delta.content for chunk in stream)))
        (generator,), (encoder,) = map(server.replicas, ["Generator", "VisionEncoder"])
        generator.kill()
        encoder.send_signal(signal.SIGSTOP)  # so that it dies with a call open
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(answer, second, max_tokens=12, **asked)
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            encoder.kill()
            text += "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            assert (text, waiting.result()) == (whole, expected[1])
        metrics = fetch(f"http://127.0.0.1:{port}/metrics")[1]
        assert any("failover" in line and line.endswith(" 1.0") for line in metrics.splitlines())


def test_a_reranker_alone_is_a_whole_server():
    url = f"http://127.0.0.1:{(port := free_port())}"
    with Process(BIN / "octavo", "serve", MS_MARCO, "--port", port) as server:
        server.wait_for(f"with {MS_MARCO} for reranking")
        body = {"query": "What do cats eat?", "documents": ["Rome is old.", "Cats eat fish."]}
        assert [each["index"] for each in fetch(f"{url}/rerank", body)[1]["results"]] == [1, 0]
        assert not (server.replicas("Generator") or server.replicas("Tokenizer"))
        for path in (
            "/",
            "/health",
            "/health_generate",
            "/metrics",
            "/v1/models",
            "/engine/snapshot",
        ):
            assert fetch(url + path)[0] == 200, path
        status, error, _ = fetch(f"{url}/v1/completions", {"prompt": "a"})
        assert status == 400 and "answers at /v1/rerank" in error["detail"]


@pytest.mark.parametrize(
    ("gpus", "given", "generator", "encoder"),
    [
        (0, {}, 0, 0),
        (1, {}, 0.9, 0.1),
        (2, {}, 1, 1),
        (2, {"tensor_parallel_size": 2}, 1, 0),
        (1, {"vision_gpu_fraction": 0}, 1, 0),
    ],
)
def test_the_encoder_takes_a_spare_gpu_or_shares_one(
    tmp_path, monkeypatch, gpus, given, generator, encoder
):
    save_vision_model(tmp_path, "qwen3_vl")
    settings, made, make = Settings(model=str(tmp_path), **given), {}, app.deployment

    def noting(*arguments, **options):
        deployment = make(*arguments, **options)
        made[deployment.name] = deployment.ray_actor_options["num_gpus"]
        return deployment

    monkeypatch.setattr(app, "deployment", noting)
    monkeypatch.setattr(app, "needed_variables", lambda settings: [])
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 8, "GPU": gpus})
    monkeypatch.setattr("ray.nodes", list)
    app.assemble(settings, [resolve(settings)], [])
    assert (made["Generator"], made["VisionEncoder"]) == (generator, encoder)
