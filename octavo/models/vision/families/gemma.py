"""Gemma 3 and Gemma 4, in which the tokens of an image attend to all of that image."""

from typing import Any

from octavo.models.vision.family import Pixels, SpanConfig, VisionFamily
from octavo.models.vision.types import ImageLayout

_FEWEST_TOKENS, _MOST_TOKENS = 70, 1120  # the budgets for one image that Gemma 4 knows


class Gemma3(VisionFamily):
    """Gemma 3. Every image is resized to one square, and has as many tokens."""

    processor = "Gemma3ImageProcessorPil"

    def span_config(self, raw: dict[str, Any]) -> SpanConfig:
        tokens = int(raw.get("mm_tokens_per_image", 256))
        return SpanConfig(bidirectional="all", max_bidirectional=tokens)

    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        start, token = "<start_of_image>", "<image_soft_token>"
        text = f"\n\n{start}{token}<end_of_image>\n\n"
        return ImageLayout(start, text, token, (config.mm_tokens_per_image,))

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        return list(model.get_image_features(pixels["pixel_values"]).pooler_output)


class Gemma4(VisionFamily):
    """Gemma 4. An image keeps its shape, within a budget of tokens."""

    processor = "Gemma4ImageProcessorPil"

    def span_config(self, raw: dict[str, Any]) -> SpanConfig:
        text = raw["text_config"]
        pad = int(text.get("pad_token_id") or 0)  # for the per-layer embeddings
        if text.get("use_bidirectional_attention") != "vision":
            return SpanConfig(token_id=pad)
        return SpanConfig(bidirectional="window", max_bidirectional=_MOST_TOKENS, token_id=pad)

    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        return {"max_soft_tokens": _FEWEST_TOKENS} if low_detail else {}

    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        token, count = "<|image|>", int(pixels["num_soft_tokens_per_image"][0])
        return ImageLayout(token, f"<|image>{token}<image|>", token, (count,))

    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        found = model.get_image_features(pixels["pixel_values"], pixels["image_position_ids"])
        return list(found.pooler_output)
