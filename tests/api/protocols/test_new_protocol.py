"""A new protocol is one schema, one writer and one line in `GENERATION_ROUTES`."""

import pytest

from octavo.api.protocols.common.generation import GenerationBody, SamplingFields
from octavo.api.protocols.common.writer import Writer, sse_data
from octavo.api.routes.inference import GENERATION_ROUTES
from tests.support.live_server import fetch
from tests.support.server import serving


class TinyBody(GenerationBody, SamplingFields):
    inputs: str
    stream: bool = False

    def translate(self):
        return [self.request(self.inputs, max_tokens=16)]


class TinyWriter(Writer[TinyBody]):
    def response(self, choices):
        return {"generated_text": choices[0].text()}

    def stream_delta(self, delta):
        return sse_data(delta.text()) if delta.text() else ""


@pytest.fixture(scope="module")
def url(wide):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(GENERATION_ROUTES, "/tiny", {TinyBody: TinyWriter})
        with serving(wide) as server:
            yield server.url


def test_it_generates_with_the_shared_sampling_fields(url):
    body = {"inputs": "a", "guided_choice": ["b"]}
    assert fetch(f"{url}/tiny", body)[1] == {"generated_text": "b"}
    assert fetch(f"{url}/tiny", body | {"stream": True})[1] == 'data: "b"\n\ndata: [DONE]\n\n'


def test_a_wrong_field_is_a_400_that_names_it(url):
    status, response, _ = fetch(f"{url}/tiny", {"inputs": "a", "temperature": -1})
    assert (status, response["error"]["param"]) == (400, "temperature")


def test_its_schema_is_in_the_openapi_document(url):
    document = fetch(f"{url}/openapi.json")[1]
    assert "/tiny" in document["paths"] and "TinyBody" in document["components"]["schemas"]
