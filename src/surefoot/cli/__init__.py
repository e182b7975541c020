"""The `surefoot` command.

Each command is the `command` of the module with its name. Those modules import the rest of the
library inside their functions, so that `--help` is quick.
"""

from importlib import import_module
from typing import Any

import click

from surefoot.cli.mistakes import in_one_line

_COMMANDS = ("demo", "new", "check", "openapi", "migrate", "keys", "operations", "limits", "worker")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with in_one_line():
            return super().invoke(ctx)


@click.group(
    "surefoot",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: surefoot demo",
)
@click.version_option(package_name="surefoot")
def main() -> None:
    """Idempotency keys, rate limits and one REST contract for FastAPI."""
