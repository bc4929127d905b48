"""Joins the page's sources into one document, which asks no host for any other file."""

import base64
import functools
import hashlib
import re
from dataclasses import dataclass
from importlib import resources
from string import Template

_SOURCES = resources.files("octavo.web")
_STYLES = "base", "chat", "engine"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+)\.js";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function\*?|function\*?|class|const) (\w+))", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    html: str
    headers: dict[str, str]


def render(recording: bytes | None = None) -> Page:
    """The page of a live server, or one that plays what `recording.pack` gave."""
    style, script = _style(), _script()
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        f"""connect-src '{"self" if recording is None else "none"}'; img-src data:; """
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    html = Template(_read("index.html")).substitute(
        policy=policy,  # in the document too, since a file has no headers
        style=style,
        script=script,
        recording=base64.b64encode(recording or b"").decode(),
    )
    headers = {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return Page(html, headers)


@functools.cache
def _style() -> str:
    return "".join(_read(f"styles/{name}.css") for name in _STYLES)


@functools.cache
def _script() -> str:
    """Each module gets a scope of its own, after those that it imports. Exports share one."""
    linked: dict[str, str] = {}

    def link(name: str) -> None:
        source = _read(f"scripts/{name}.js")
        for imported in _IMPORT.findall(source):
            if imported not in linked:
                link(imported)
        names = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub("", source))
        linked[name] = f"const {{{names}}} = (() => {{\n{body}return {{{names}}};\n}})();\n"

    link("main")
    return "".join(linked.values())


def _read(path: str) -> str:
    return _SOURCES.joinpath(path).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
