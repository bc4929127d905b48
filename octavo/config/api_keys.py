"""Reads the API keys from files or the environment, and identifies a caller by its key.

Keys are read in the process that checks them, since Ray logs whatever it passes on. The API key
check on each HTTP request is in api/middleware/auth.py.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from octavo.errors import StartupError, one_line

logger = logging.getLogger(__name__)

API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "OCTAVO_API_KEY", "OCTAVO_ADMIN_KEY"
_RELOAD_SECONDS = 1
_MAX_FILE_BYTES = 1 << 20
_LINE = re.compile(r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>.*?))(?:\s+#.*)?""")
# Taking a heading, a remark or a placeholder for a key would let in anyone who guesses it.
_HEADING = re.compile(r"(?i)(octavo_)?(api[-_ ]?)?(key|token)s?")
_PLACEHOLDER = re.compile(r"\$(\{.*\}|\(.*\)|[A-Z_]+)")
# An unquoted line that looks like one of these is more likely a mistake than a key.
_MISTAKES = {
    r"(export\s+)?[A-Za-z_]\w*\s*=\s*[^=].*|[A-Z_]+=": "looks like NAME=VALUE",
    r"(//|;|--|/\*|[\[{<]).*|.*:|[^A-Za-z0-9]*": "looks like a remark, or like JSON, YAML or INI",
    r".*[\s,;].*": "has a space, a tab, a comma or a semicolon",
    r""".*["'`].*""": "has a stray quote",
}

_Found = tuple[list[str], str | None]  # the keys, and the first error, which quotes no key
_Environ = Mapping[str, str]


@dataclass(frozen=True)
class Caller:
    """Who sent a request. Each key is a tenant, and a server with no key has one tenant."""

    tenant: str  # a hash of the key
    is_admin: bool  # whether it may watch and abort others' requests, and use any priority
    may_update: bool = False  # whether it may change weights and adapters

    @property
    def only_tenant(self) -> str | None:
        """The tenant whose requests it may watch and abort, or None for all."""
        return None if self.is_admin else self.tenant


ANYONE = Caller("", is_admin=True)


class KeySource:
    """The keys in a file or, where no file is named, in an environment variable."""

    def __init__(self, setting: str, file: str | None, variable: str, env: _Environ) -> None:
        value = env.get(variable)
        self._file, self._name = file, f"{setting} {file}" if file else variable
        self._text: str | None = None  # of the file, when it was last parsed
        self.keys, self._problem = self._from_file(file) if file else self._from_variable(value)
        if self._problem:
            raise StartupError(self._problem)

    def reload(self) -> None:
        """Reads the file again. Only the keys that it gives now work, whatever is wrong with it."""
        if not self._file:
            return
        self.keys, problem = self._from_file(self._file)
        if problem and problem != self._problem:
            logger.error("%s", problem)
        self._problem = problem

    def _from_file(self, file: str) -> _Found:
        try:
            text = _read_text(Path(file).expanduser())
        except (OSError, ValueError) as error:
            self._text = None
            return [], f"cannot read {self._name}: {one_line(error)}"
        if text == self._text:
            return self.keys, self._problem
        self._text = text
        return _parse(text, self._name)

    def _from_variable(self, value: str | None) -> _Found:
        if value is None:
            return [], None
        if "\n" in (text := value.strip()):  # several keys, written as in a file
            return _parse(text, self._name)
        if not (key := _unquoted(text)):
            return [], f"{self._name} is set but empty: give it a key, or unset it"
        problem = _unusable(key)
        return [key], f"{self._name} {problem}" if problem else None


class KeyStore:
    """The keys that a server accepts. It follows changes to their files within a second."""

    def __init__(
        self,
        api_key_file: str | None = None,
        admin_key_file: str | None = None,
        environ: _Environ = os.environ,
    ) -> None:
        self._users = KeySource("api_key_file", api_key_file, API_KEY_VARIABLE, environ)
        self._admins = KeySource("admin_key_file", admin_key_file, ADMIN_KEY_VARIABLE, environ)
        # Decided at the start, so that emptying a file cannot open the server.
        self.required = bool(self._users.keys or self._admins.keys)
        # A server's only key is also its admin, for as long as it stays the only one.
        self._only_key = set() if self._admins.keys else {*self._users.keys}
        self._index()

    def identify(self, offered: Iterable[str]) -> Caller | None:
        """Returns the caller whose key the request offers, or None if it must be refused."""
        if not self.required:
            return ANYONE
        if time.monotonic() - self._read_at > _RELOAD_SECONDS:
            self._reload()
        # Keys are looked up by their hash, so the time taken reveals nothing about them.
        return next(filter(None, (self._callers.get(_digest(key)) for key in offered)), None)

    def _reload(self) -> None:
        before = self._users.keys, self._admins.keys
        self._users.reload()
        self._admins.reload()
        self._read_at = time.monotonic()
        if before != (self._users.keys, self._admins.keys):
            self._index()

    def _index(self) -> None:
        """Rebuilds the table of callers from the current keys."""
        users, admins = ({*map(_digest, each.keys)} for each in (self._users, self._admins))
        # A key that becomes the only one is not made an admin: the requests of the removed keys
        # may still be running.
        is_only_key = len(users) == 1 and self._only_key == {*self._users.keys}
        self._only_key = self._only_key if is_only_key else set()
        self._callers = {
            digest: Caller(digest[:32], is_only_key or digest in admins, digest not in users)
            for digest in users | admins
        }
        self._read_at = time.monotonic()


def key_variables() -> set[str]:
    """Returns the names of the key variables that are set in this process."""
    return {API_KEY_VARIABLE, ADMIN_KEY_VARIABLE} & os.environ.keys()


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None


def _parse(text: str, name: str) -> _Found:
    """Returns the keys on a key file's valid lines, and the error for its first invalid line."""
    keys, problems = [], []
    numbered = enumerate(map(str.strip, text.splitlines()), 1)
    lines = [(number, line) for number, line in numbered if line and not line.startswith("#")]
    for number, line in lines:
        parts = _LINE.fullmatch(line)
        assert parts
        key = (parts["double"] or parts["single"] or parts["bare"] or "").strip()
        if len(lines) > 1 and number == lines[0][0] and _HEADING.fullmatch(key):
            problems.append(f"{name}, line {number}, looks like a column heading: put # before it")
        elif problem := _unusable(key) or (parts["bare"] and _mistake(key)):
            problems.append(f"{name}, line {number}, {problem}")
        else:
            keys.append(key)
    return keys, next(iter(problems), None if keys else f"{name} holds no key")


def _mistake(bare: str) -> str | None:
    """Says why an unquoted line is probably not meant as a key, or returns None."""
    for pattern, problem in _MISTAKES.items():
        if re.fullmatch(pattern, bare):
            return f"{problem}. Write one key a line, start a comment with #, or quote the key"
    return None


def _unusable(key: str) -> str | None:
    """Says why a key cannot be used, quoted or not, or returns None."""
    if not key:
        return "has an empty key"
    if key.startswith("#"):
        return "has a comment in place of a key"
    if _PLACEHOLDER.fullmatch(key):
        return "has a variable or a command that no shell has expanded"
    if "\0" in key:
        return "has NUL bytes, as UTF-16 does; save it as UTF-8"
    if not (key.isascii() and key.isprintable()):
        return "has a character that an HTTP header cannot carry"
    return None


def _unquoted(text: str) -> str:
    """Strips the quotes that Docker's and Kubernetes' env files leave around a value."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].strip() if is_quoted else text


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
