"""Decodes an image's file into RGB pixels, as a viewer would show them."""

import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

from octavo.errors import RequestError, one_line
from octavo.models.vision.types import invalid_image

FORMATS = "PNG", "JPEG", "WEBP", "GIF"  # Pillow has dozens more, and runs Ghostscript for one
MAX_PIXELS = 8192 * 8192

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # ours is the lower


def decode_image(data: bytes) -> Image.Image:
    """Returns the first frame, turned as its EXIF data says, and on white where it is transparent.

    Raises a `RequestError` if it cannot. The size is checked from the header, before any decoding.
    """
    too_large = invalid_image(f"has over {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return _as_rgb(ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise invalid_image("is damaged, or is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # what a decoder raises depends on where the file breaks
        raise invalid_image(f"is damaged ({one_line(error)[:100]})") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = image.point(lambda value: value / 257).convert("L")
        image.info.pop("transparency", None)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
