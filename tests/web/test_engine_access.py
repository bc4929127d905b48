"""The page with a key that may chat but not watch the engine."""

import json

from playwright.sync_api import expect

from benchmarks.browser import ask
from tests.observe.support import needs
from tests.support import eventually

pytestmark = needs("chromium")
MESSAGE = "Watching the engine takes an <b>admin</b> key."
SNAPSHOT = {"type": "snapshot", "payload": {"deployments": [{"name": "Generator"}]}}


def test_a_403_is_shown_and_not_retried_until_another_key_is_entered(page, server):
    watched = []

    def guard(route):
        key = route.request.headers.get("authorization", "").removeprefix("Bearer ")
        if route.request.url.endswith("/events"):
            watched.append(key)
        if key not in ("user", "admin"):
            route.fulfill(status=401, json={"error": {"message": "No key."}})
        elif "/engine/" not in route.request.url:
            route.continue_()
        elif key == "user":
            route.fulfill(status=403, json={"error": {"message": MESSAGE}})
        else:
            route.fulfill(body=f"data: {json.dumps(SNAPSHOT)}\n\n")

    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    server.models = ["first", "second"]
    page.route("**/{v1,engine}/**", guard)
    page.clock.install()
    page.reload()
    enter("user")
    page.get_by_role("link", name="Both").click()
    expect(page.get_by_text(MESSAGE)).to_be_visible()
    expect(page.locator("#model option")).to_have_text(["first", "second"])
    page.clock.fast_forward(600_000)
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_role("button", name="Enter another key").click()
    enter("mistyped")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    answer = ask(page, "Q")
    # Playwright runs `guard` only while this thread is inside one of its calls.
    eventually(lambda: page.title() and server.replies)
    server.reply().finish("Chat works.")
    expect(answer).to_contain_text("Chat works.")
    assert watched == ["user", "mistyped", "user"]

    page.get_by_role("button", name="Enter another key").click()
    enter("admin")
    expect(page.locator("#graph")).to_contain_text("Generator")
    expect(page.get_by_text(MESSAGE)).to_be_hidden()
