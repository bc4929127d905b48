"""An image as people have it gives the pixels that a viewer shows, and a bad one a clear error."""

import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from octavo.errors import RequestError
from octavo.models.vision.decoding import decode_image
from tests.support.images import draw, huge_png, saved

PLAIN = draw(5)


def difference(data, expected=PLAIN):
    found = decode_image(data)
    assert (found.mode, found.size) == ("RGB", expected.size)
    return np.abs(np.asarray(found, float) - np.asarray(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("PNG", "RGB"),
        ("PNG", "RGBA"),
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("WEBP", "RGB"),
        ("GIF", "RGB"),
    ],
)
def test_each_format_and_colour_mode(kind, mode):
    assert difference(saved(PLAIN.convert(mode), kind, quality=98)) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_exif_data_says(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    assert difference(saved(PLAIN.rotate(90, expand=True), kind, exif=exif, quality=98)) < 3


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("GIF", "RGBA")]
)
def test_what_is_transparent_is_white(kind, mode):
    image, expected = Image.new("RGBA", (20, 20)), Image.new("RGB", (20, 20), "white")
    for each in image, expected:
        each.paste("black", (5, 5, 9, 9))
    assert difference(saved(image.convert(mode), kind, lossless=True), expected) == 0


def test_16_bit_grey_keeps_its_shades():
    grey = PLAIN.convert("L")
    assert difference(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey) == 0


def test_an_animation_gives_its_first_frame():
    assert difference(saved(PLAIN, "GIF", save_all=True, append_images=[draw(6)])) < 2


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "ICO"])
def test_no_other_format_is_decoded(kind):
    with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF"):
        decode_image(saved(PLAIN, kind))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_an_error_of_the_request_or_an_image(kind):
    whole, rng = saved(PLAIN, kind), random.Random(0)
    with pytest.raises(RequestError, match="is damaged"):
        decode_image(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert decode_image(bytes(data)).mode == "RGB"
        except RequestError as error:
            assert error.code == "invalid_image"


@pytest.mark.parametrize("side", [8193, 50_000])
def test_too_many_pixels_are_refused_under_a_cap_on_memory_and_cpu_time(side):
    program = """
import resource, sys, time
from octavo.models.vision.decoding import decode_image
resource.setrlimit(resource.RLIMIT_DATA, (64 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2,) * 2)
decode_image(sys.stdin.buffer.read())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], input=huge_png(side), capture_output=True
    )
    assert done.stderr.endswith(b"RequestError: has over 67,108,864 pixels\n")
