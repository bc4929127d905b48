"""Images through every chat protocol, on a small random model."""

import base64
import http.server
import threading
import time
from unittest import mock

import anthropic
import httpx
import openai
import pytest
from typer.testing import CliRunner

from octavo.cli.main import app
from octavo.models.vision.tower import VisionTower
from tests.support.images import about, data_url, draw, image_part, save_vision_model, saved
from tests.support.live_server import client_of
from tests.support.server import serving

IMAGE, DAMAGED = draw(1), saved(draw(1))[:200]
KEYS = "first-key", "second-key"
GREEDY = {"model": "m", "temperature": 0}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
IMAGE_TOKEN = "<image>"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sees")
    save_vision_model(folder, "idefics3")
    with serving(folder, KEYS, max_images=4, allowed_media_domains="127.0.0.1") as running:
        running.openai = client_of(running.url).with_options(api_key=KEYS[0])
        running.anthropic = running.anthropic.with_options(api_key=KEYS[0])
        yield running


@pytest.fixture
def embedded():
    with mock.patch.object(
        VisionTower, "embed", autospec=True, side_effect=VisionTower.embed
    ) as spy:
        yield spy


def chat(rig, *messages, key=KEYS[0]):
    client = rig.openai.with_options(api_key=key)
    return client.chat.completions.create(messages=messages, max_tokens=8, **GREEDY)


def last_request(rig):
    asked = rig.stages.admitted[-1]
    return asked.prompt, asked.spans


def block(image):
    data = base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_every_protocol_and_spelling_gives_the_model_the_same_prompt(rig):
    chat(rig, about(IMAGE, draw(2)))
    expected, text = last_request(rig), {"type": "text", "text": "What is this?"}
    assert len(expected[1]) == 10  # four tiles and the whole, of each
    parts = [{"type": "input_image", "image_url": data_url(each)} for each in (IMAGE, draw(2))]
    content = [*parts, text | {"type": "input_text"}]
    rig.openai.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=1, **GREEDY
    )
    assert last_request(rig) == expected
    messages = [{"role": "user", "content": [block(IMAGE), block(draw(2)), text]}]
    rig.anthropic.messages.create(model="m", messages=messages, max_tokens=1)
    assert last_request(rig) == expected
    counted = rig.anthropic.messages.count_tokens(model="m", messages=messages)
    assert counted.input_tokens == len(expected[0])
    for encode in base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"="):
        chat(
            rig,
            about(
                *(f"DATA:image/jpg;base64,{encode(saved(i)).decode()}" for i in (IMAGE, draw(2)))
            ),
        )
        assert last_request(rig) == expected


def test_low_detail_is_one_tile(rig):
    chat(rig, about(IMAGE, detail="low"))
    assert len(last_request(rig)[1]) == 1


@pytest.mark.parametrize(("image", "spans"), [(IMAGE, 5), (DAMAGED, 0)], ids=["whole", "damaged"])
def test_a_tools_image_is_seen_and_a_damaged_one_becomes_a_note(rig, image, spans):
    def check():
        assert len(last_request(rig)[1]) == spans
        assert ("[image omitted: it cannot be read]" in rig.stages.last_prompt) == (not spans)

    question = {"role": "user", "content": "Look."}
    result = {"role": "tool", "tool_call_id": "c", "content": [image_part(image)]}
    chat(rig, question, {"role": "assistant", "tool_calls": [CALL]}, result)
    check()
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = [{"type": "input_image", "image_url": data_url(image)}]
    items = [question, call, {"type": "function_call_output", "call_id": "c", "output": output}]
    rig.openai.responses.create(input=items, max_output_tokens=1, **GREEDY)
    check()
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [block(image)],
        "is_error": True,
    }
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    rig.anthropic.messages.create(model="m", messages=[question, *turns], max_tokens=1)
    check()
    chat(rig, about(image), {"role": "assistant", "content": "Yes."}, question)
    check()


def test_a_damaged_image_in_the_last_turn_is_a_400_that_says_which(rig):
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content: image 2 is damaged"):
        chat(rig, about(IMAGE, DAMAGED))
    content = [{"type": "input_image", "file_id": "file-1"}]
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content: image 1 must be a data"):
        rig.openai.responses.create(input=[{"role": "user", "content": content}], **GREEDY)
    messages = [{"role": "user", "content": [block(DAMAGED)]}]
    with pytest.raises(
        anthropic.BadRequestError, match=r"Could not process image: .*image 1 is dam"
    ):
        rig.anthropic.messages.create(model="m", messages=messages, max_tokens=1)


def test_limits_are_checked_before_any_image_is_embedded(rig, embedded):
    with pytest.raises(openai.BadRequestError, match="5 images, and max_images is 4"):
        chat(rig, about(*map(draw, range(10, 15))))
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat(rig, about(draw(15), text="x" * 2040))
    assert not embedded.called


def test_a_typed_image_token_stays_text(rig):
    chat(rig, about(IMAGE, text=f"{IMAGE_TOKEN} and {IMAGE_TOKEN}"))
    prompt, spans = last_request(rig)
    assert prompt.count(prompt[spans[0].start]) == sum(span.length for span in spans)


def test_different_images_share_no_block_past_their_start(rig):
    system = {"role": "system", "content": "Say what you see, and nothing but what you see."}
    chat(rig, system, about(draw(20)))
    cached = chat(rig, system, about(draw(21))).usage.prompt_tokens_details.cached_tokens
    start = last_request(rig)[1][0].start
    assert cached == start // 16 * 16 > 0


def test_an_image_is_cached_and_not_encoded_again_except_for_another_tenant(rig, embedded):
    first = chat(rig, about(draw(30)))
    history = (
        about(draw(30)),
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "?"},
    )
    cached = chat(rig, *history).usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.prompt_tokens // 16 * 16 and embedded.call_count == 1
    other = chat(rig, *history, key=KEYS[1]).usage.prompt_tokens_details.cached_tokens
    assert (other, embedded.call_count) == (0, 2)


def test_the_models_list_says_that_it_takes_images(rig):
    assert rig.openai.models.list().data[0].input_modalities == ["text", "image"]


@pytest.fixture(scope="module")
def files():
    """A file server on loopback. `127.0.0.1` is listed for it, and `localhost` is not."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Host"])
            moved = {"/moved": "/image", "/loop": "/loop", "/file": "file:///no/such/image.png"}
            moved["/away"] = f"http://localhost:{self.server.server_port}/image"
            self.send_response(302 if self.path in moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moved.get(self.path, ""))
            self.end_headers()
            time.sleep(1 if self.path == "/slow" else 0)
            self.wfile.write(bytes(21 << 20) if self.path == "/large" else saved(IMAGE))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # the client hangs up on what it refuses
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_url_of_a_listed_host_is_downloaded(rig, files):
    chat(rig, about(IMAGE))
    expected = last_request(rig)
    for path in "/image", "/moved":
        chat(rig, about(files[0] + path))
        assert last_request(rig) == expected


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/away", "'localhost', which is not in the server's allowed_media_domains"),
        ("/file", "allowed_media_domains"),
        ("/loop", "over 5 redirects"),
        ("/gone", "HTTP 404"),
        ("/large", "over 20 MiB"),
        ("/slow", "took over 0.5 s"),
    ],
)
def test_a_download_that_breaks_a_rule_is_refused(rig, files, monkeypatch, path, reason):
    if path == "/slow":
        monkeypatch.setattr("octavo.api.image_urls.TIMEOUT_SECONDS", 0.5)
    with pytest.raises(openai.BadRequestError, match=reason):
        chat(rig, about(files[0] + path))
    assert not any("localhost" in host for host in files[1])


def test_no_file_and_no_other_host_is_read(rig, files, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(IMAGE))
    port, before = httpx.URL(files[0]).port, len(files[1])
    urls = [f"http://localhost:{port}/image", f"http://127.0.0.1@localhost:{port}/image"]
    for url in *urls, (tmp_path / "a.png").as_uri(), str(tmp_path / "a.png"):
        with pytest.raises(openai.BadRequestError, match="allowed_media_domains"):
            chat(rig, about(url))
    assert len(files[1]) == before


def test_octavo_chat_sends_its_images_with_the_first_turn(rig, tmp_path):
    (tmp_path / "a b.jpg").write_bytes(saved(IMAGE, "JPEG"))
    arguments = ["chat", "--url", rig.url, "--api-key", KEYS[0], "--max-tokens", "1", "--image"]
    assert CliRunner().invoke(app, [*arguments, str(tmp_path / "a b.jpg")], "a\nb\n").exit_code == 0
    assert len(last_request(rig)[1]) == 5 and "<user>b" in rig.stages.last_prompt
    missing = CliRunner().invoke(app, [*arguments, str(tmp_path / "no.png"), "a"])
    assert "cannot read the image" in str(missing.exception)
