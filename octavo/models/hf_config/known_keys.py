"""Finds the keys that a model's config.json may have, and their defaults, in the model's code.

That code is parsed and not imported: importing any of transformers' config classes imports torch,
and remote code may run only in a generator.
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_MODEL_TYPE = re.compile(r'^    model_type(?:: \S+)? = "([^"]+)"', re.MULTILINE)
_CONFIG_CLASS = re.compile(r"^class (\w+Config)\(", re.MULTILINE)
_CONFIG_BASE = re.compile(r"^class \w+\([\w.]*?(\w+Config)\)", re.MULTILINE)
_QUOTED_WORD = re.compile(r"""["'](\w+)["']""")


class KnownKeys(NamedTuple):
    """The keys that a model's code declares or reads. Both are empty if no code was found."""

    config: frozenset[str]
    rope: frozenset[str]  # inside `rope_parameters`, beyond those of the standard RoPE types


def transformers_has(model_type: str) -> bool:
    """Whether the installed transformers implements this `model_type`."""
    return model_type in _config_files()


def known_keys(model_types: Iterable[str], remote_code: Iterable[Path] = ()) -> KnownKeys:
    """The keys of these model types in transformers, and of a repository's own Python files."""
    files = list(remote_code)
    bases = [base for file in files for base in _CONFIG_BASE.findall(_text(file))]
    for name in *model_types, *bases:
        if declaring := _config_files().get(name):
            files += [declaring, *declaring.parent.glob("modeling_*.py")]
    rope_lines = [line for file in files for line in _text(file).splitlines() if "rope" in line]
    return KnownKeys(
        frozenset().union(*(_keys_in(_text(file)) for file in files)),
        frozenset(_QUOTED_WORD.findall("\n".join(rope_lines))),
    )


def integer_defaults(model_type: str) -> dict[str, int]:
    """The whole numbers that transformers assumes for keys that config.json leaves out."""
    if not (file := _config_files().get(model_type)):
        return {}
    text, defaults = _text(file), {}
    for node in ast.parse(text).body:
        if model_type in _MODEL_TYPE.findall(ast.get_source_segment(text, node) or ""):
            defaults = {key: _integer(value) for key, value in _fields(node)}
    return {key: value for key, value in defaults.items() if value is not None}


@functools.cache
def _config_files() -> dict[str, Path]:
    """transformers' files, by each model type and each config class that they define."""
    spec = importlib.util.find_spec("transformers")
    if not (spec and spec.origin):
        return {}
    files: dict[str, Path] = {}
    for file in sorted(Path(spec.origin).parent.glob("models/*/configuration_*.py")):
        text = _text(file)
        files |= dict.fromkeys(_MODEL_TYPE.findall(text) + _CONFIG_CLASS.findall(text), file)
    return files


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")


@functools.cache
def _keys_in(code: str) -> frozenset[str]:
    """What the config classes in the code declare, and what the rest reads from a config."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError):  # the model cannot be importing that file
        return frozenset()
    keys: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name) if name.endswith("Config"):
                keys.update(_declared(node))
            case ast.Attribute(owner, key) if _is_config(owner):
                keys.add(key)
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(key)), *_]):
                if _is_config(owner):
                    keys.add(key)
    return frozenset(keys)


def _is_config(node: ast.expr) -> bool:
    """Whether an expression looks like a config, as `config` and `self.text_config` do."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name.endswith("config")
    return False


def _declared(config_class: ast.ClassDef) -> Iterator[str]:
    """The keys that a config class declares: as fields, arguments, attributes or aliases."""
    yield from (key for key, _ in _fields(config_class))
    for node in ast.walk(config_class):
        match node:
            case ast.FunctionDef("__init__", arguments):
                yield from (each.arg for each in arguments.args[1:] + arguments.kwonlyargs)
            case ast.Attribute(ast.Name("self"), key, ast.Store()):
                yield key
            case ast.Call(ast.Attribute(ast.Name("kwargs")), [ast.Constant(str(key)), *_]):
                yield key
            case ast.Compare(ast.Constant(str(key)), [ast.In()], [ast.Name("kwargs")]):
                yield key
            case ast.Assign([ast.Name("attribute_map")], aliases):
                yield from _QUOTED_WORD.findall(ast.unparse(aliases))


def _fields(node: ast.stmt) -> Iterator[tuple[str, ast.expr | None]]:
    """A dataclass's fields, each with its default."""
    for statement in node.body if isinstance(node, ast.ClassDef) else ():
        match statement:
            case ast.AnnAssign(ast.Name(key), _, default):
                yield key, default


def _integer(node: ast.expr | None) -> int | None:
    """The value of an integer literal or of a product of two, such as `4096 * 32`."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.BinOp(ast.Constant(int(left)), ast.Mult(), ast.Constant(int(right))):
            return left * right
    return None
