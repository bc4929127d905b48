"""The page takes an image that is picked, pasted or dropped, and sends it with every later turn."""

import base64
import io
import random

from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import ask, finished
from tests.support.images import data_url, draw, image_part, saved
from tests.support.observability import needs

pytestmark = needs("chromium")
SEND_FILE = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  const event = kind === "paste"
    ? new ClipboardEvent(kind, { clipboardData: data, bubbles: true })
    : new DragEvent(kind, { dataTransfer: data, bubbles: true });
  document.getElementById("prompt").dispatchEvent(event);
}"""


def pick(page, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": data})


def test_images_go_with_their_turn_and_survive_a_reload(page, server):
    images, waiting = list(map(draw, range(4))), page.locator("#attachments img")
    pick(page, saved(images[0]))
    for count, kind in enumerate(["paste", "drop", "drop"], 1):
        expect(waiting).to_have_count(count)
        page.evaluate(SEND_FILE, [kind, list(saved(images[count]))])
    expect(waiting).to_have_count(4)
    page.get_by_role("button", name="Remove the image").last.click()
    content = [*map(image_part, map(data_url, images[:3])), {"type": "text", "text": "What?"}]
    for prompt in "What?", "And?":
        page.reload()
        answer = ask(page, prompt)
        assert server.reply().finish("Shapes.").messages[0] == ("user", content)
        finished(answer)
        expect(waiting).to_have_count(0)
        expect(page.locator(".question img")).to_have_count(3)


def test_a_large_photo_is_scaled_down_and_another_file_is_refused(page, server):
    pick(page, b"no image")
    expect(page.locator("#bad-image")).to_contain_text("a.png is not an image")
    pick(page, saved(Image.frombytes("L", (4096, 400), random.Random(0).randbytes(4096 * 400))))
    expect(page.locator("#attachments img")).to_have_count(1)
    ask(page, "What?")
    url = server.reply().finish("Noise.").messages[0][1][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (2048, 200)
