"""Drives the web page in headless Chromium, to time its frames or to take screenshots.

python -m benchmarks.server.web_page frames
python -m benchmarks.server.web_page live DIR

`frames` times frames over a pool of 100,000 KV blocks. `live` runs the browser tests' steps against
a real server, and saves screenshots in DIR.
"""

import json
import random
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, expect

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from tests.support import browser as steps
from tests.support.viewports import PHONE

BLOCKS, RUNNING, TABLE, SECONDS = 100_000, 256, 250, 10
_FRAMES = """async (seconds) => {
    const times = [await new Promise(requestAnimationFrame)];
    while (times.at(-1) - times[0] < 1000 * seconds)
        times.push(await new Promise(requestAnimationFrame));
    return times.slice(1).map((time, i) => time - times[i]);
}"""


def busy_server(seconds: int) -> Iterator[dict[str, Any]]:
    """Yields a synthetic recording, in which ten steps a second each replace one sequence."""
    rng = random.Random(0)
    tables = {n: list(range(n * TABLE, (n + 1) * TABLE)) for n in range(RUNNING)}
    used = RUNNING * TABLE
    blocks = {"total": BLOCKS, "used": used, "shared": 0, "cached": BLOCKS - used, "free": 0}

    def state(tick: int) -> dict[str, Any]:
        size = {"prompt_tokens": 3000, "computed_tokens": 3000}
        running = [
            {"id": f"{n}", "request": f"{n:06x}", "generated_tokens": 4 * (tick + RUNNING - n)}
            | size
            for n in tables
        ]
        return {"replica": "r", "blocks": blocks, "running": running}

    generator = state(0) | {"model": "synthetic", "block_size": 16, "max_num_seqs": RUNNING}
    generator["map"] = "u" * used + "c" * (BLOCKS - used)
    generator["tables"] = {n: [0, table] for n, table in tables.items()}
    yield {"format": "octavo-events", "version": 1}
    yield {"type": "snapshot", "timestamp": 1, "payload": {"generators": [generator]}}
    cached = list(range(used, BLOCKS))
    for tick in range(10 * seconds):
        rng.shuffle(cached)
        left, taken = tables.pop(tick), cached[:TABLE]
        tables[tick + RUNNING], cached[:TABLE] = taken, left
        step = state(tick) | {"seconds": 0.1, "prompt_tokens": 3000, "generated_tokens": 1024}
        step |= {"changes": {"u": taken, "c": left}, "tables": {tick + RUNNING: [0, taken]}}
        finish = {"request": f"{tick:06x}", "seconds": {"decode": 9, "first_token": 1, "total": 10}}
        for kind, payload in ("step", step), ("finish", finish):
            yield {"type": kind, "step": tick, "timestamp": 1 + tick / 10, "payload": payload}


def export(recording: Path) -> str:
    """Exports a recording as a static page, and returns its file URL."""
    site = recording.with_suffix("")
    subprocess.run([OCTAVO[0], "replay", recording, "--export", site], check=True)
    return (site / "index.html").as_uri()


def frames(browser: Browser, folder: Path) -> None:
    recording = folder / "busy.jsonl"
    recording.write_text("".join(json.dumps(event) + "\n" for event in busy_server(SECONDS + 5)))
    with steps.visit(browser, export(recording)) as page:
        steps.blocks(page, "64,000 in use")
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def busy_seconds() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return float(next(it["value"] for it in metrics if it["name"] == "TaskDuration"))

        before = busy_seconds()
        times = page.evaluate(_FRAMES, SECONDS)
        busy = (busy_seconds() - before) / SECONDS
    median, late = statistics.median(times), statistics.quantiles(times, n=100)[98]
    print(f"{len(times) / SECONDS:.0f} frames/s; the main thread is busy {busy:.0%} of the time")
    print(f"between frames: median {median:.1f} ms, p99 {late:.1f} ms, most {max(times):.1f} ms")


def live(browser: Browser, folder: Path) -> None:
    folder.mkdir(parents=True)
    recording = folder / "recording.jsonl"
    with serving([*OCTAVO, "--record", str(recording), "--events-show-text"]) as (url, _):
        with steps.visit(browser, url) as page:
            steps.tune(page, {"Temperature": "0"})
            steps.a_chat_streams_and_is_stopped(page)
            steps.blocks_fill_are_shared_and_free_up(page, url)
            steps.tune(page, {"Max tokens": "16"})
            steps.finished(steps.ask(page, steps.MARKUP))
            expect(page.locator(".question").last).to_have_text(steps.MARKUP)
            steps.has_no_markup(page)
        with steps.holding(url, "Who was Aldus?"), steps.holding(url, "How is paper made?"):
            screenshots(browser, url, folder)
        with steps.visit(browser, url) as page:
            steps.blocks(page, "0 in use")
    with steps.visit(browser, export(recording)) as page:
        steps.a_replay_plays(page)
        page.screenshot(path=folder / "replay.png")
    print(f"Every step passed. The screenshots are in {folder}")


def screenshots(browser: Browser, url: str, folder: Path) -> None:
    with steps.visit(browser, url) as page:
        steps.tune(page, {"Temperature": "0", "System prompt": "You are a concise programmer."})
        steps.finished(steps.ask(page, "Write a Python function that checks for a prime."))
        expect(steps.ask(page, steps.STORY)).to_contain_text("tokens/s")
        page.wait_for_timeout(1500)
        page.screenshot(path=folder / "light.png")
        page.emulate_media(color_scheme="dark")
        page.get_by_label("Running").get_by_role("listitem").first.hover()
        page.screenshot(path=folder / "dark.png")
    with steps.visit(browser, url, **PHONE) as page:
        steps.tune(page, {"Max tokens": "100"})
        steps.finished(steps.ask(page, "List three uses of Python, with a line of code for one."))
        page.screenshot(path=folder / "phone-chat.png")
        page.get_by_role("link", name="Engine").click()
        steps.blocks(page, "[1-9]")
        page.screenshot(path=folder / "phone-engine.png")


def main() -> None:
    parser = make_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("frames")
    commands.add_parser("live").add_argument("folder", type=Path, help="a new folder")
    arguments = parser.parse_args()
    with steps.chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        if arguments.command == "live":
            live(browser, arguments.folder.absolute())
        else:
            frames(browser, Path(scratch))


if __name__ == "__main__":
    main()
