"""The table in docs/reference/settings.md. `python -m tests.support.settings_table` prints it."""

from octavo.config.flags import choices_of, default_of, help_of
from octavo.config.settings import Settings


def settings_table():
    """Every setting's key, default and help text, as Markdown."""
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name in Settings.model_fields:
        default = f"`{value}`" if (value := default_of(name)) else ""
        choices = ", ".join(f"`{choice}`" for choice in choices_of(name))
        meaning = f"One of {choices}. {help_of(name)}" if choices else help_of(name)
        lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(settings_table())
