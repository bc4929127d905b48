"""`octavo exports`: a hidden command with which cluster/environment.sh reads a secrets file."""

from pathlib import Path


def exports(file: Path) -> None:
    """Print an env file as shell commands, for cluster/environment.sh."""
    from octavo.config.env_file import shell_exports

    print(shell_exports(file))
