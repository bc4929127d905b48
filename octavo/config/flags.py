"""The settings as command-line flags, and as the table that running this module prints."""

import inspect
import itertools
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from octavo.config.settings import Settings

_ADAPTERS = "--lora-modules"


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command one flag for each setting, in place of its `**flags`."""
    own = list(inspect.signature(command).parameters.values())[:-1]
    signature = inspect.Signature([*own, *map(_option, Settings.model_fields)])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


def join_adapters(arguments: list[str]) -> list[str]:
    """vLLM's `--lora-modules` may be repeated, and takes several values. Ours takes one list."""
    kept: list[str] = []
    values: list[str] = []
    place, taking = 0, False
    for previous, argument in itertools.pairwise(["", *arguments]):
        flag, equals, value = argument.partition("=")
        more = taking and (argument.startswith("{") or (equals and not flag.startswith("-")))
        if flag == _ADAPTERS:
            place, taking = len(kept), True
            values += [value] if equals else []
        elif more or (previous == _ADAPTERS and not argument.startswith("--")):
            values.append(argument)
        else:
            taking = False
            kept.append(argument)
    if len(values) < 2:
        return arguments
    joined = f"[{','.join(values)}]" if values[0].startswith("{") else ",".join(values)
    return [*kept[:place], _ADAPTERS, joined, *kept[place:]]


def settings_table() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        default = f"`{value}`" if (value := _default(name)) else ""
        choices = ", ".join(f"`{choice}`" for choice in _choices(name))
        meaning = f"One of {choices}. {field.description}" if choices else field.description
        lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines)


def _default(name: str) -> str | None:
    """A setting's default as a user would type it, if it has one."""
    default = Settings.model_fields[name].default
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    if isinstance(default, bool):
        return str(default).lower()
    return None if default in (None, {}) else str(default)


def _choices(name: str) -> tuple[str, ...]:
    annotation = Settings.model_fields[name].annotation
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def _option(name: str) -> inspect.Parameter:
    """Values stay text, so that a flag and a config key are read by the same code."""
    field, flag = Settings.model_fields[name], name.replace("_", "-")
    switch = field.annotation is bool
    default = None if switch else _default(name)
    option = typer.Option(
        f"--{flag}/--no-{flag}" if switch else f"--{flag}",
        help=f"{field.description}  [default: {default}]" if default else field.description,
        show_default=False,
        metavar=None if switch else "|".join(_choices(name)) or "VALUE",
    )
    kind: Any = bool | None if switch else str | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


if __name__ == "__main__":
    print(settings_table())
