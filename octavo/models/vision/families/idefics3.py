"""Idefics3 and SmolVLM: an image is cut into tiles, which a small copy of the whole follows."""

from typing import Any

from octavo.models.vision.family import Pixels, VisionFamily
from octavo.models.vision.types import ImageLayout

_IMAGE, _BORDER = "<image>", "<fake_token_around_image>"


class Idefics3(VisionFamily):
    """Idefics3, as which the first SmolVLM is stored too."""

    processor, language_model = "Idefics3ImageProcessorPil", "text_model"

    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        return {"return_row_col_info": True} | ({"do_image_splitting": False} if low_detail else {})

    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        rows, columns, tower = pixels["rows"][0][0], pixels["cols"][0][0], config.vision_config
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{at + 1}>{_IMAGE}" for at in range(columns))
            + "\n"
            for row in range(rows)
        ]
        text = "\n".join(filter(None, ["".join(lines), f"{_BORDER}<global-img>{_IMAGE}{_BORDER}"]))
        per_tile = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
        return ImageLayout(_IMAGE, text, _IMAGE, (per_tile,) * (rows * columns + 1))

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        """Runs a tile at a time, whose activations stay in a CPU's cache. No tile has padding."""
        tiles = pixels["pixel_values"][0]
        return [
            model.connector(model.vision_model(pixel_values=part).last_hidden_state).flatten(0, 1)
            for part in tiles.split(1 if tiles.is_cpu else len(tiles))
        ]


class SmolVlm(Idefics3):
    """SmolVLM 2."""

    processor = "SmolVLMImageProcessorPil"
