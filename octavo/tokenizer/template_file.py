"""Loads the chat template that --chat-template names, and refuses a broken one at startup."""

import json
import re
from pathlib import Path

import jinja2
import jinja2.nodes

from octavo.errors import StartupError, one_line

_GENERATION = re.compile(r"({%[-+]?)\s*generation\b")
_JSON_START = re.compile(r'\s*("|[{[]\s*"|\[\s*{\s*")')

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_template(name: str) -> str:
    """Reads a Jinja file, or the template inside a JSON file such as tokenizer_config.json."""
    if name == "chatml":
        return CHATML
    try:
        template = _unwrap(Path(name).expanduser().read_text(encoding="utf-8-sig"))
        _check(template)
    except UnicodeDecodeError as error:
        raise StartupError(f"chat_template {name!r} is not UTF-8: save it as that") from error
    except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(
            f"chat_template {name!r} is neither `chatml` nor a Jinja file: {one_line(error)}"
        ) from error
    return template


def _unwrap(text: str) -> str:
    """Returns the template in a file's text, which is either Jinja or JSON."""
    if not _JSON_START.match(text):
        # Blank lines that an editor left after the last statement would end every prompt.
        return text.rstrip() if text.rstrip().endswith("%}") else text
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it begins as JSON does, but is not JSON: {error}") from None
    if isinstance(value, dict):
        value = value.get("chat_template")
    if not isinstance(value, str):
        raise ValueError("it is JSON, but does not hold one template under chat_template")
    return value


def _check(template: str) -> None:
    """Raises if the template does not parse, or shows a common mistake of copying and pasting."""
    if template.lstrip().startswith("```"):
        raise ValueError("it begins with a Markdown code fence")
    # Only transformers knows the `generation` tag; for the syntax, any block will do.
    parsable = _GENERATION.sub(
        r"\1 block generation", template.replace("endgeneration", "endblock")
    )
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(parsable)
    if not any(node.name == "messages" for node in tree.find_all(jinja2.nodes.Name)):
        raise ValueError("it never reads `messages`" if template.strip() else "it is empty")
    written = (node.data for node in tree.find_all(jinja2.nodes.TemplateData))
    if "\n" not in template.strip() and any("\\n" in text for text in written):
        raise ValueError("it has \\n in place of line breaks, as if copied out of a JSON file")
