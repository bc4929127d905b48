import pytest

from tests.support.browser import chromium, visit
from tests.support.scripted_page import ScriptedServer


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    with chromium() as running:
        yield running


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def page(browser, server):
    """The Chat view, over the scripted server."""
    with visit(browser, f"{server.url}#/chat") as opened:
        yield opened
