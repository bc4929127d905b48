"""Collects the images of a chat history, in whichever form a protocol or a tool gives them."""

import secrets
from typing import Any

from octavo.tokenizer.types import ImageInput

IMAGE_TYPES = "image_url", "input_image", "image"


class Images(dict[str, ImageInput]):
    """A conversation's images, each under the mark that stands for it in a message's text."""

    def add(self, part: dict[str, Any]) -> str:
        """Takes a part of one of `IMAGE_TYPES`. Returns its mark, for a line of its own."""
        inner = part.get("image_url")
        detail = part.get("detail") or (inner.get("detail") if isinstance(inner, dict) else None)
        mark = f"image{secrets.token_hex(12)}"
        self[mark] = ImageInput(_url_of(part), low_detail=detail == "low")
        return mark

    def after(self, prefix: str, text: str) -> str:
        """Puts a prefix before a text, whose first line may be a mark that must stand alone."""
        return prefix + ("\n" if text.partition("\n")[0] in self else "") + text

    def require(self, text: str, field: str) -> None:
        """Notes that the images in this text are of the turn that is being answered."""
        for mark in self.keys() & text.split("\n") if self else ():
            self[mark] = self[mark]._replace(field=field)


def _url_of(part: dict[str, Any]) -> str:
    """Reads the forms of OpenAI, Anthropic, MCP, LangChain and transformers."""
    match part:
        case (
            {"image_url": str(url) | {"url": str(url)}}
            | {"source": {"url": str(url)}}
            | {"url": str(url)}
        ):
            return url
        case (
            {"source": {"data": str(data)}}
            | {"data": str(data)}
            | {"base64": str(data)}
            | {"image": str(data)}
        ):
            return data if ":" in data[:10] else f"data:;base64,{data}"
    return ""
