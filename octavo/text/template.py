"""The chat template that --chat-template names."""

import re
from pathlib import Path

import jinja2

from octavo.errors import StartupError, one_line

_GENERATION = re.compile(r"({%[-+]?)\s*generation\b")

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_template(name: str) -> str:
    if name == "chatml":
        return CHATML
    try:
        template = Path(name).expanduser().read_text(encoding="utf-8-sig")
        # Only transformers knows the `generation` tag; for the syntax, any block will do.
        parsable = template.replace("endgeneration", "endblock")
        parsable = _GENERATION.sub(r"\1 block generation", parsable)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(parsable)
    except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(
            f"chat_template {name!r} is neither `chatml` nor a Jinja file: {one_line(error)}"
        ) from error
    return template
