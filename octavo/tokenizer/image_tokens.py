"""Puts images' tokens into a prompt, as a multimodal model's processor would.

1. `with_placeholders` turns each image's mark into what makes the chat template write the model's
   placeholder.
2. `expand_text` replaces each placeholder in the rendered text by its image's own layout.
3. `expand_ids` repeats each image token, once the text has been tokenized.
"""

import re
from collections.abc import Mapping, Sequence

from octavo.errors import RequestError
from octavo.models.vision.types import ImageLayout
from octavo.tokenizer.types import Json


def with_placeholders(
    messages: list[Json], layouts: Mapping[str, ImageLayout], takes_parts: bool
) -> list[Json]:
    """Makes a user's images parts of its message, if the template `takes_parts`.

    Templates drop or refuse an image anywhere else, so there the placeholder is written as text.
    """
    placeholder = next(iter(layouts.values())).placeholder
    marks = re.compile(f"\n?(?:{'|'.join(layouts)})\n?")

    def rewritten(message: Json) -> Json:
        first, *rest = marks.split(message["content"])
        if not (rest and takes_parts and message["role"] == "user"):
            return message | {"content": placeholder.join([first, *rest])}
        parts: list[Json] = [{"type": "text", "text": first}]
        for text in rest:
            parts += {"type": "image"}, {"type": "text", "text": text}
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    return list(map(rewritten, messages))


def expand_text(rendered: str, layouts: Sequence[ImageLayout]) -> str:
    first, *rest = rendered.split(layouts[0].placeholder)
    if len(rest) != len(layouts):
        raise _mismatch()
    return first + "".join(image.text + text for image, text in zip(layouts, rest, strict=True))


def expand_ids(
    ids: list[int], token: int | None, layouts: Sequence[ImageLayout]
) -> tuple[list[int], tuple[int, ...]]:
    """Returns the prompt's ids, and the position of each run of the image `token`."""
    places = [index for index, each in enumerate(ids) if each == token]
    runs = [length for image in layouts for length in image.runs]
    if len(places) != len(runs):
        raise _mismatch()
    expanded, starts = ids[: places[0]], []
    for place, end, length in zip(places, [*places[1:], len(ids)], runs, strict=True):
        starts.append(len(expanded))
        expanded += [ids[place]] * length + ids[place + 1 : end]
    return expanded, tuple(starts)


def _mismatch() -> RequestError:
    message = "This model's chat template and tokenizer do not give each image its image tokens."
    return RequestError(message, "messages")
