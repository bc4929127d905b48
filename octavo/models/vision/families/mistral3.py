"""Mistral 3, with Pixtral's tower: an image keeps its shape, and a token ends each of its rows."""

from typing import Any

from octavo.models.vision.family import LOW_DETAIL_SIDE, Pixels, VisionFamily
from octavo.models.vision.types import ImageLayout

_IMAGE = "[IMG]"


class Mistral3(VisionFamily):
    """Mistral Small 3.1 and later, and Ministral 3."""

    processor = "PixtralImageProcessorPil"

    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"patch_size": _token_side(config)}
        if low_detail:
            options["size"] = {"longest_edge": min(processor.size["longest_edge"], LOW_DETAIL_SIDE)}
        return options

    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        rows, columns = (pixels["image_sizes"][0] // _token_side(config)).tolist()
        text = "[IMG_BREAK]".join([_IMAGE] * rows) + "[IMG_END]"
        return ImageLayout(_IMAGE, text, _IMAGE, (columns,) * rows)

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        found = model.get_image_features(pixels["pixel_values"], pixels["image_sizes"])
        return list(found.pooler_output)


def _token_side(config: Any) -> int:
    """Returns the side, in pixels, of the square that one token stands for."""
    return int(config.vision_config.patch_size * config.spatial_merge_size)
