"""New weights and adapters on a real server with two generators and two ingresses, under load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo import LLM, SamplingParams
from tests.support.live_server import BIN, PATIENCE, Process, events_of, fetch
from tests.support.versions import save_lora, save_trained
from tests.support.waiting import free_port, until

STREAMS = 16
SHARED = {"num_blocks": 256, "max_loras": 2, "threads": 1}
SAMPLING = {"max_tokens": 24, "ignore_eos": True}


def prompt_of(stream):
    return list(range(500, 540 + stream))


@pytest.mark.parametrize("changes", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_each_answer_is_that_of_a_fresh_engine_on_its_version(wide, tmp_path, changes):
    weights = [save_trained(wide, tmp_path / f"weights-{i}", i) for i in range(changes)]
    adapters = [save_lora(wide, tmp_path / f"adapter-{i}", i) for i in range(changes + 1)]
    url, done, answers = f"http://127.0.0.1:{(port := free_port())}", threading.Event(), []

    def post(path, key="admin", **body):
        content = json.dumps(body, default=str).encode()
        status, reply, _ = fetch(url + path, content, {"x-api-key": key})
        assert status == 200, reply
        return reply

    def ask(stream, name=None, worker=None):
        asked = {"prompt": prompt_of(stream), "seed": stream, "stream": True, **SAMPLING}
        asked["model"] = name or ("tuned" if stream % 2 else "base")
        headers = {"x-api-key": "user"} | (
            {} if worker is None else {"x-smg-target-worker": worker}
        )
        status, text, _ = fetch(f"{url}/v1/completions", asked, headers)
        assert status == 200, text
        (mark,) = {event["system_fingerprint"] for event in events_of(text)}
        return mark, stream, "".join(event["choices"][0]["text"] for event in events_of(text))

    def keep_asking(stream):
        while not done.is_set():
            answers.append(ask(stream))

    flags = SHARED | {"served_model_name": "base", "lora_modules": f"tuned={adapters[-1]}"}
    flags |= {"min_replicas": 2, "ingress_replicas": 2, "update_folders": tmp_path}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    keys = {"OCTAVO_API_KEY": "user", "OCTAVO_ADMIN_KEY": "admin"}
    with Process(BIN / "octavo", "serve", wide, "--port", port, *flags, env=keys) as server:
        versions, expected = [(wide, adapters[-1])], {}
        for new_weights, new_adapter in zip(weights, adapters, strict=False):
            versions += [(new_weights, versions[-1][1]), (new_weights, new_adapter)]
        for folder, adapter in versions:
            with LLM(folder, lora_modules={"tuned": adapter}, **SHARED) as fresh:
                params = [SamplingParams(seed=stream, **SAMPLING) for stream in range(STREAMS)]
                prompts, names = list(map(prompt_of, range(STREAMS))), [None, "tuned"] * 8
                for stream, each in enumerate(fresh.generate(prompts, params, lora_request=names)):
                    expected[each.system_fingerprint, stream] = each.outputs[0].text
        server.wait_for("octavo is ready")

        with ThreadPoolExecutor(STREAMS) as pool:
            running = [pool.submit(keep_asking, stream) for stream in range(STREAMS)]
            try:
                for folder, adapter in zip(weights, adapters, strict=False):
                    base = post("/update_weights_from_disk", model_path=folder)
                    assert ask(0)[0] == base["system_fingerprint"]
                    loaded = {"lora_name": "tuned", "lora_path": adapter, "load_inplace": True}
                    tuned = post("/v1/load_lora_adapter", **loaded)
                    assert ask(1)[0] == tuned["system_fingerprint"]
            finally:
                done.set()
            assert [each.result() for each in running] == [None] * STREAMS
        assert all(expected[mark, stream] == text for mark, stream, text in answers)
        assert len({mark for mark, _, _ in answers}) > 2 * changes
        print(len(answers), "answers")

        # Replicas that start later get the current version, and a name that came at run time.
        post("/v1/load_lora_adapter", lora_name="late", lora_path=adapters[changes - 1])
        last = [ask(0), ask(1)]
        assert all(ask(1, "late", worker) == last[1] for worker in "01")
        assert post("/reset_prefix_cache")["success"]
        old = server.replicas("Generator") + server.replicas("Ingress")
        for process in old:
            process.kill()
        until(lambda: fetch(f"{url}/health")[0] == 200, PATIENCE)
        assert [ask(0), ask(1, "late")] == last
