"""Builds the web page as one HTML document, with its styles and scripts inline.

One document is what lets `octavo replay --export` write a single file that opens from disk, and
lets the server show the page, before any API key is given, from the one route `/`.

The scripts are ordinary ES modules, but `_bundle` joins them, because browsers cannot import one
inline module from another. An import map of `data:` URLs could stand in, at a cost. Either the
Content Security Policy allows `data:` scripts, so that injected markup could run and read the API
key, or it lists each module's hash, which needs the import map's `integrity` field and so shuts out
older browsers. The bundle needs one hash.
"""

import base64
import functools
import hashlib
import posixpath
import re
from dataclasses import dataclass
from importlib import resources
from string import Template

_SOURCES = resources.files("octavo.web")
_STYLES = "base", "chat", "engine"
# The only forms that the bundler understands: named imports from a relative path, and `export`
# before a function, class or constant.
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "(\.[\w./]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function\*?|function\*?|class|const) (\w+))", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    """The document, and the response headers to serve it with."""

    html: str
    headers: dict[str, str]


def render(recording: bytes | None = None) -> Page:
    """Builds the page of a live server, or one that replays the result of `recording.pack`."""
    style = "".join(_read(f"styles/{name}.css") for name in _STYLES)
    script = _bundle()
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
def _bundle() -> str:
    """Joins main.js and all that it imports into one script.

    Each module becomes a function that runs after those it imports, and whose result, its exports,
    is kept in `modules` under its path. Circular imports are not supported.
    """
    linked: dict[str, str] = {}

    def link(path: str) -> None:
        def replace_import(found: re.Match[str]) -> str:
            imported = posixpath.normpath(posixpath.join(posixpath.dirname(path), found[2]))
            if imported not in linked:
                link(imported)
            return f'const {found[1]} = modules["{imported}"];'

        source = _IMPORT.sub(replace_import, _read(f"scripts/{path}"))
        names = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", source)
        linked[path] = f'modules["{path}"] = (() => {{\n{body}return {{{names}}};\n}})();\n'

    link("main.js")
    return "const modules = {};\n" + "".join(linked.values())


@functools.cache
def _read(path: str) -> str:
    return _SOURCES.joinpath(path).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """Returns the Content Security Policy source that allows exactly this inline text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
