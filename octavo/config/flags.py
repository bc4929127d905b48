"""Derives the command-line flags from `Settings`."""

import inspect
import itertools
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from octavo.config.settings import Settings

_ADAPTERS = "--lora-modules"
Command = Callable[..., None]


def with_setting_flags(*names: str) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command one flag for each of the named settings.

    The command's last parameter is `**flags`, and gets None for each flag that is not given.
    """

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        signature = inspect.Signature([*own, *map(_option, names)])
        command.__signature__ = signature  # type: ignore[attr-defined]
        return command

    return decorate


def join_adapters(arguments: list[str]) -> list[str]:
    """Rewrites a command line so that it has at most one `--lora-modules`, with one value.

    vLLM's flag may be repeated, and takes several values each time. Typer cannot parse that.
    """
    kept: list[str] = []
    values: list[str] = []
    place, taking = 0, False  # where the flag goes in `kept`, and whether values may follow
    for previous, argument in itertools.pairwise(["", *arguments]):
        flag, equals, value = argument.partition("=")
        is_adapter = argument.startswith("{") or (equals and not flag.startswith("-"))
        if flag == _ADAPTERS:
            place, taking = len(kept), True
            values += [value] if equals else []
        elif (taking and is_adapter) or (previous == _ADAPTERS and not argument.startswith("--")):
            values.append(argument)
        else:
            taking = False
            kept.append(argument)
    if len(values) < 2:
        return arguments
    joined = f"[{','.join(values)}]" if values[0].startswith("{") else ",".join(values)
    return [*kept[:place], _ADAPTERS, joined, *kept[place:]]


def help_of(name: str) -> str:
    """Returns a setting's docstring as one line."""
    return " ".join(str(Settings.model_fields[name].description).split())


def default_of(name: str) -> str | None:
    """Returns a setting's default as a user would type it, if it has one."""
    default = Settings.model_fields[name].default
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    if isinstance(default, bool):
        return str(default).lower()
    return None if default in (None, {}) else str(default)


def choices_of(name: str) -> tuple[str, ...]:
    annotation = Settings.model_fields[name].annotation
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def _option(name: str) -> inspect.Parameter:
    """Returns a setting's flag. Its value stays text, to be parsed just as a config key's is."""
    flag, text = name.replace("_", "-"), help_of(name)
    kind: Any
    if Settings.model_fields[name].annotation is bool:
        kind, option = bool, typer.Option(f"--{flag}/--no-{flag}", help=text, show_default=False)
    else:
        if default := default_of(name):
            text += f"  [default: {default}]"
        metavar = "|".join(choices_of(name)) or "VALUE"
        kind, option = str, typer.Option(f"--{flag}", help=text, metavar=metavar)
    typed = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=typed)
