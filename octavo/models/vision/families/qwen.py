"""Qwen3-VL and Qwen3.5: an image keeps its shape, and its tokens form a grid for M-RoPE."""

from typing import Any

from octavo.models.vision.family import LOW_DETAIL_SIDE, Pixels, SpanConfig, VisionFamily
from octavo.models.vision.types import ImageLayout

_IMAGE = "<|image_pad|>"
_PLACEHOLDER = f"<|vision_start|>{_IMAGE}<|vision_end|>"


class Qwen35(VisionFamily):
    """Qwen3.5, dense or with experts."""

    processor = "Qwen2VLImageProcessorPil"
    default_sections = 11, 11, 10  # of RoPE's frequencies: for time, rows and columns

    def span_config(self, raw: dict[str, Any]) -> SpanConfig:
        text = raw["text_config"]
        rope = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
        _, rows, columns = rope.get("mrope_section") or self.default_sections
        return SpanConfig(self.deepstack_layers(raw), (int(rows), int(columns)))

    def deepstack_layers(self, raw: dict[str, Any]) -> int:
        return 0

    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        areas = {name: processor.size[name] for name in ("shortest_edge", "longest_edge")}
        smaller = {name: min(area, LOW_DETAIL_SIDE**2) for name, area in areas.items()}
        return {"size": smaller} if low_detail else {}

    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        grid = pixels["image_grid_thw"][0, 1:] // config.vision_config.spatial_merge_size
        rows, columns = grid.tolist()
        return ImageLayout(_PLACEHOLDER, _PLACEHOLDER, _IMAGE, (rows * columns,), columns)

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        return [model.visual(pixels["pixel_values"], pixels["image_grid_thw"]).pooler_output]


class Qwen3Vl(Qwen35):
    """Qwen3-VL, whose tower also gives features of its inner layers (DeepStack)."""

    default_sections = 24, 20, 20

    def deepstack_layers(self, raw: dict[str, Any]) -> int:
        return len(raw["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        """Returns each token's embedding, with its DeepStack features beside it."""
        found = model.visual(pixels["pixel_values"], pixels["image_grid_thw"])
        parts = found.pooler_output, *found.deepstack_features
        joined = parts[0].new_empty(len(parts[0]), len(parts), parts[0].shape[1])
        for index, part in enumerate(parts):
            joined[:, index] = part
        return [joined.flatten(1)]
