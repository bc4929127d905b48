"""The base class of the families that take images. Importing a family needs no torch."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from octavo.models.vision.types import ImageLayout

LOW_DETAIL_SIDE = 512  # pixels, as in OpenAI's API
Pixels = Mapping[str, Any]  # what an image processor makes of one image: tensors, by name


@dataclass(frozen=True)
class SpanConfig:
    """How a language model reads embedding spans, beyond putting them in their tokens' places."""

    # DeepStack: a span has further vectors, one to add after each of so many first layers.
    deepstack_layers: int = 0
    # Multimodal RoPE: how many frequencies turn with an image token's row, and with its column.
    mrope_sections: tuple[int, int] | None = None
    # The attention layers in which a span's tokens also see its later tokens.
    bidirectional: Literal["none", "window", "all"] = "none"
    max_bidirectional: int = 0  # the most tokens of such a span
    token_id: int = 0  # what any other embedding table is asked for, in a span's place


class VisionFamily(abc.ABC):
    """What differs between families: the image processor, the tower and an image's tokens."""

    processor: str  # the class in transformers, one that needs only Pillow
    language_model = "language_model"  # the module that is left out when the tower is loaded

    def span_config(self, raw: dict[str, Any]) -> SpanConfig:
        """Reads from the contents of config.json how the language model treats an image."""
        return SpanConfig()

    @abc.abstractmethod
    def options(self, processor: Any, config: Any, low_detail: bool) -> dict[str, Any]:
        """Returns the image processor's arguments. `config` is transformers' for the model."""

    @abc.abstractmethod
    def layout(self, pixels: Pixels, config: Any) -> ImageLayout:
        """Returns the image's tokens, as the family's full processor would write them."""

    @abc.abstractmethod
    def embed(self, model: Any, pixels: Pixels) -> list[Any]:
        """Runs the tower. Returns tensors of [tokens, width], which are the rows in order."""
