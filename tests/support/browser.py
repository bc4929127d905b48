"""Steps through the page in headless Chromium, for the tests and for a live server."""

import contextlib
import json
import re
import shutil
import urllib.request
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

STORY = "Write a very long story about a lighthouse keeper."
PREFIX = "You are the patient guide of a small museum of books and printing. " * 12
MARKUP = (
    "<img src=x onerror=alert(1)><script>alert(2)</script>"
    "[a](javascript:alert(3)) [b](JaVaScRiPt:alert(4)) [c](data:text/html,5)"
)
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_PIXELS = """(canvas, state) => {
    const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(`--${state}`).slice(1), 16);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4)
        count += data[i + 3] === 255 && (data[i] << 16 | data[i + 1] << 8 | data[i + 2]) === wanted;
    return count;
}"""

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    if not (path := shutil.which("chromium")):
        raise FileNotFoundError("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_OFFLINE)


@contextlib.contextmanager
def visit(browser: Browser, url: str, **options: Any) -> Iterator[Page]:
    """Fails if the page throws, opens an alert, runs into its own policy or asks elsewhere."""
    options = {"viewport": {"width": 1440, "height": 900}} | options
    faults: list[str] = []
    asked: list[str] = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error.stack)))
        page.on("dialog", lambda dialog: faults.append(f"alert {dialog.message}"))
        page.on("console", lambda it: faults.extend(re.findall(".*Security Policy.*", it.text)))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        try:
            yield page
        finally:
            assert not faults, faults
    strays = [each for each in asked if not each.startswith((url.partition("#")[0], "blob:"))]
    assert not strays, strays


def ask(page: Page, prompt: str) -> Locator:
    """Sends a message, and returns the element of its answer."""
    expect(page.locator("#model option").first).to_be_attached()
    page.get_by_label("Message").fill(prompt)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def finished(answer: Locator) -> Locator:
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def tune(page: Page, settings: dict[str, str]) -> None:
    """Fills in the Settings form, by label."""
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Settings").click()


def blocks(page: Page, pattern: str) -> None:
    """Waits for counts such as "3 in use, 0 shared, 9 cached"."""
    expect(page.get_by_role("img", name=re.compile(f"^Blocks: {pattern}"))).to_be_visible()


def pixels(page: Page, state: str) -> int:
    """Counts the block grid's pixels that have that state's colour."""
    return int(page.locator("canvas.grid").evaluate(_PIXELS, state))


def seek(page: Page, seconds: float) -> None:
    move = "(bar, to) => { bar.value = to; bar.dispatchEvent(new Event('input')) }"
    page.get_by_label("Position").evaluate(move, seconds)


@contextlib.contextmanager
def holding(url: str, question: str, headers: dict[str, str] | None = None) -> Iterator[str]:
    """Keeps another client's request, which begins with PREFIX, running within the block."""
    messages = [{"role": "system", "content": PREFIX}, {"role": "user", "content": question}]
    body = json.dumps({"messages": messages, "ignore_eos": True, "stream": True}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, headers or {})
    with urllib.request.urlopen(request) as lines:
        yield json.loads(next(line for line in lines if line.startswith(b"data:"))[5:])["id"]


def a_chat_streams_and_is_stopped(page: Page) -> None:
    answer = ask(page, STORY)
    text, row = answer.locator(".markdown"), page.get_by_label("Running").get_by_role("listitem")
    expect(text).to_contain_text(re.compile(".{20}"))
    expect(text).not_to_have_text(str(text.text_content()))
    expect(row.locator(".chip")).to_have_text("you")
    expect(row.locator(".stream :not(.muted)")).to_contain_text(re.compile(".{20}"))

    page.get_by_role("button", name="Stop").click()
    expect(finished(answer)).to_contain_text(re.compile(r"Stopped · first token .* \d+ tokens/s"))
    expect(row).to_have_count(0)
    expect(page.locator("#finished summary").first).to_contain_text(re.compile("^you"))
    expect(page.locator("#finished summary").first).not_to_contain_text("length")


def blocks_fill_are_shared_and_free_up(
    page: Page, url: str, headers: dict[str, str] | None = None
) -> None:
    blocks(page, "0 in use, 0 shared")
    with holding(url, "Who made the first press?", headers) as first:
        blocks(page, r"[1-9]\d+ in use, 0 shared")
        assert pixels(page, "used") > 0 == pixels(page, "shared")
        with holding(url, "What is an octavo?", headers) as second:
            blocks(page, r"[1-9]\d* in use, [1-9]\d* shared")
            assert pixels(page, "shared") > 0
            tables = []
            for name in (first[-6:], second[-6:]):
                page.get_by_label("Running").locator("li", has_text=name).focus()
                expect(caption := page.locator(".pool figcaption")).to_contain_text(f"{name} holds")
                tables.append(_numbers(str(caption.text_content()).partition(": ")[2]))
            assert tables[0][:8] == tables[1][:8] and tables[0][-1] not in tables[1], tables
    blocks(page, r"0 in use, 0 shared, [1-9]\d+ cached")
    assert pixels(page, "cached-fill") > 0 == pixels(page, "used") == pixels(page, "shared")


def a_replay_plays(page: Page) -> None:
    """Checks the replay of a recording in which two requests shared a prefix, and all ended."""
    page.get_by_label("Speed").select_option("2")
    blocks(page, r"[1-9]\d* in use")
    page.get_by_role("button", name="Pause").click()
    length = float(str(page.get_by_label("Position").get_attribute("max")))

    def counts_at(seconds: float) -> str:
        seek(page, seconds)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        expect(page.locator("#engine")).to_have_attribute("aria-busy", "false")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        labels = "grids => grids.map(grid => grid.ariaLabel).join()"  # none before a generator
        return str(page.locator("canvas.grid").evaluate_all(labels))

    forwards = {at: counts_at(at) for at in (length * part / 16 for part in range(1, 17))}
    assert forwards[length].startswith("Blocks: 0 in use, 0 shared")
    expect(page.locator("#finished summary").first).to_be_visible()
    shared = next(at for at, counts in forwards.items() if re.search(r" [1-9]\d* shared", counts))
    assert counts_at(shared) == forwards[shared]
    assert pixels(page, "shared") > 0


def has_no_markup(page: Page) -> None:
    expect(
        page.locator("main :is(img, script, a:not([href^=http], [href^=mailto]))")
    ).to_have_count(0)


def _numbers(runs: str) -> list[int]:
    spans = re.findall(r"(\d+)\D?(\d*)", runs)
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]
