"""The page in headless Chromium, over the real routes and a small model."""

import json
import re
import socket
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from octavo.cli.replay import export
from octavo.web.page import render
from octavo.web.recording import pack
from tests.support import browser as steps
from tests.support.browser import MARKUP, ask, finished, visit
from tests.support.observability import needs
from tests.support.server import serving
from tests.support.viewports import PHONE

pytestmark = needs("chromium")
RECORDING = Path(__file__).with_name("recording-v1.jsonl")
PLAIN = {"quantization": "none", "dtype": "float32"}


@pytest.fixture
def slow(rig, monkeypatch):
    """An answer that fills the context takes about a minute."""
    forward = rig.stages.engine.runner.forward
    monkeypatch.setattr(
        rig.stages.engine.runner, "forward", lambda chunks: time.sleep(0.03) or forward(chunks)
    )
    return rig


def exported(recording, folder):
    return export(render(pack(recording)), folder).as_uri()


def test_a_chat_streams_and_stops_and_blocks_fill_are_shared_and_free_up(browser, slow):
    with visit(browser, slow.url) as page:
        steps.a_chat_streams_and_is_stopped(page)
        steps.blocks_fill_are_shared_and_free_up(page, slow.url)


def test_a_chat_sends_its_settings_and_history_and_shows_markdown_and_errors(browser, rig):
    code = "if a < b:\n    print('**')"
    said = (
        f"<think>Hm.</think>## Plan\n1. **one** *two* a_b_c\n   - `x`\n2. 2 * 3 * 4\n\n"
        f"```py\n{code}\n```\n> said\n\n| h |\n|---|\n| d |"
    )
    permissions = ["clipboard-read", "clipboard-write"]
    with visit(browser, rig.url, permissions=permissions, **PHONE) as page:
        steps.tune(page, {"System prompt": "Be brief.", "Top-k": "7", "Seed": "5"})
        with rig.stages.saying(said):
            answer = finished(ask(page, "First"))
        sampling = rig.stages.admitted[-1].sampling
        assert sampling.top_k == 7
        shown = {"h4": "Plan", "ol strong": "one", "em": "two", "ol ul code": "x", "td": "d"}
        for selector, text in (shown | {"blockquote": "said", ".thoughts p": "Hm."}).items():
            assert answer.locator(selector).all_text_contents() == [text]
        expect(answer.get_by_text("Hm.")).to_be_hidden()
        answer.locator(".code").get_by_role("button", name="Copy").click()
        expect(answer.get_by_text("Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == code
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]

        with rig.stages.saying("Again."):
            page.get_by_role("button", name="Regenerate").click()
            expect(finished(page.locator(".answer"))).to_contain_text("Again.")
            expect(ask(page, "long " * 3000).get_by_role("alert")).to_contain_text("context")
            finished(ask(page, "Second"))
            turns = re.findall(r"\n(.*)<\|im_end", rig.stages.last_prompt)
            assert turns == ["Be brief.", "First", "Again.", "Second"]
            page.get_by_role("button", name="New chat").click()
            finished(ask(page, "Third"))
            assert "First" not in rig.stages.last_prompt


def test_the_key_is_asked_for_and_markup_in_names_prompts_and_answers_stays_text(browser, wide):
    with (
        serving(wide, ["secret"], served_model_name=MARKUP, **PLAIN) as rig,
        socket.create_server(("127.0.0.1", 0)) as elsewhere,
        visit(browser, rig.url) as page,
    ):
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("The server refused that key.")).to_be_visible()
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
        page.reload()

        picture = f"http://127.0.0.1:{elsewhere.getsockname()[1]}/picture.png"
        with rig.stages.saying(f"{MARKUP} ![seen]({picture})"):
            answer = finished(ask(page, MARKUP))
        for part in ("#model", ".question", ".answer > header", ".generator h2"):
            expect(page.locator(part)).to_have_text(MARKUP)
        expect(answer.locator(".markdown")).to_have_text(f"{MARKUP} seen")
        expect(answer.get_by_role("link")).to_have_attribute("href", picture)
        steps.has_no_markup(page)

        with browser.new_page() as other:  # the policy holds even if the page's own code slips
            other.goto(rig.url)
            assert other.evaluate("url => fetch(url).catch(() => 'refused')", picture) == "refused"
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


def test_events_are_read_under_a_prefix_again_after_a_drop_and_only_while_seen(browser, rig):
    streams, prefix = [], f"{rig.url}/under/here"

    def unprefix(route):
        if route.request.url.endswith("/engine/events") and not streams:
            streams.append(route.request)
            return route.fulfill(body='data: {"type": "snap')
        return route.continue_(url=route.request.url.replace("/under/here", ""))

    with visit(browser, f"{rig.url}#/chat") as page:
        asked = []
        page.route("**/under/here**", unprefix)
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{prefix}#/chat")
        expect(page.locator("#model")).to_have_text("org/wide")
        assert asked[-1] == f"{prefix}/v1/models"
        assert not any("engine" in url for url in asked)
        page.get_by_role("link", name="Engine").click()
        steps.blocks(page, "0 in use")
        assert asked[-2:] == [f"{prefix}/engine/events"] * 2
        with page.expect_event("requestfailed", lambda request: "events" in request.url):
            page.get_by_role("link", name="Chat").click()


def test_a_recording_of_version_1_plays_from_a_file(browser, tmp_path):
    with visit(browser, exported(RECORDING, tmp_path)) as page:
        steps.a_replay_plays(page)
        expect(page.locator("#graph strong")).to_have_count(4)
        page.get_by_label("Position").press("End")
        expect(page.locator("#finished summary")).to_have_count(4)
        expect(page.locator("#incidents li")).to_have_count(4)  # a failover, its loss, 2 preempted


def test_markup_odd_ids_and_wrong_types_in_a_recording_do_no_harm(browser, tmp_path):
    odd = [None, True, -1, 0.5, 1e308, 10**400, "__proto__", "</script>", [], [[1e99]], {"a": {}}]
    sequence = {"id": "__proto__", "request": "constructor", "prompt_tokens": 9}
    sound = {
        "replica": "__proto__",
        "model": MARKUP,
        "map": "uus" + "f" * 99_996 + "c",
        "running": [sequence],
        "waiting": [sequence],
        "waiting_count": 3,
        "tables": {"__proto__": [0, [2, 0, 1]]},
        "changes": {"u": [0]},
        "blocks": {"used": 2},
        "deployments": [{"name": MARKUP, "kind": "ingress", "replicas": {"RUNNING": 1e300}}],
        "request": "constructor",
        "text": MARKUP,
        "finish_reason": MARKUP,
        "seconds": {"queue": 3, "decode": 1, "total": 4},
    }

    def spoilt(value, wrong):
        """Every way to put `wrong` in one place."""
        yield wrong
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from (value | {key: each} for each in spoilt(inner, wrong))
        elif isinstance(value, list):
            for i, inner in enumerate(value):
                yield from ([*value[:i], each, *value[i + 1 :]] for each in spoilt(inner, wrong))

    kinds = "snapshot", "gone", "generator", "deployments", "step", "preempt", "failover"
    kinds += "finish", "text"
    payloads = [each for wrong in odd for each in spoilt(sound | {"map": "uus"}, wrong)]
    events = [
        {"type": kind, "timestamp": 1 + i / len(payloads), "step": payload, "payload": payload}
        for i, payload in enumerate(payloads)
        for kind in kinds
    ]
    # The text is drawn though no step follows it.
    events += [
        {"type": kind, "timestamp": 4 if kind == "text" else 2.5, "payload": sound}
        for kind in kinds
    ]
    lines = map(json.dumps, [{"format": "octavo-events", "version": 1}, *events])
    (file := tmp_path / "odd.jsonl").write_text("\n".join(lines))

    with visit(browser, exported(file, tmp_path)) as page:
        expect(page.get_by_role("button", name="Play")).to_be_visible()
        expect(caption := page.locator(".pool figcaption")).to_contain_text("100,000 blocks")
        row = page.get_by_label("Running").get_by_role("listitem")
        for part in (page.locator("#graph strong"), page.locator(".generator h2"), row):
            expect(part).to_contain_text(MARKUP[-100:])
        expect(page.locator("#finished summary").first).to_contain_text(f"75% queue · {MARKUP}")
        expect(page.locator("#incidents li").first).to_contain_text("lost __proto__")
        expect(page.get_by_text("and 2 more")).to_be_visible()
        steps.has_no_markup(page)

        assert steps.pixels(page, "used") > 0 == steps.pixels(page, "cached")
        page.get_by_role("slider", name="The whole pool").press("End")
        assert steps.pixels(page, "cached") > 0 == steps.pixels(page, "used")
        row.focus()
        expect(caption).to_contain_text("holds 3 blocks: 2, 0\N{EN DASH}1")
        assert steps.pixels(page, "used") > 0
