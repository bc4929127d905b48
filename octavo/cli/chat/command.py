"""The command line of `octavo chat`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from octavo.cli import options


def chat(
    prompt: Annotated[str | None, Argument(help="Send only this prompt, then exit.")] = None,
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
    model: options.Model = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(help="For sampling. 0 is greedy.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in each answer.")] = None,
    stdin: Annotated[bool, Option("--stdin", help="Append standard input to the prompt.")] = False,
    image: Annotated[
        list[Path] | None,
        Option(help="An image file to send with the first turn. It may be repeated."),
    ] = None,
) -> None:
    """Talk to a running server."""
    from octavo.cli.chat.conversation import converse
    from octavo.cli.http_client import Server

    fields = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    converse(Server(url, api_key), fields, system, prompt, stdin, image or [])
