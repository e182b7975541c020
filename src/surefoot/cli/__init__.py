"""The `surefoot` command.

Each subcommand is the function `command` in the module of the same name. The module is imported
only when its subcommand runs, so that `--help` is quick.
"""

from importlib import import_module
from typing import Any

import click

from surefoot.cli.errors import one_line_errors
from surefoot.core.errors import import_extra

_COMMANDS = {
    "demo": "Try the sample service.",
    "new": "Start a project from the sample.",
    "check": "List an app's routes and their faults.",
    "openapi": "Write an app's OpenAPI snapshot.",
    "migrate": "Create or upgrade Surefoot's tables.",
    "console": "Serve the web console for operators.",
    "keys": "Inspect and release idempotency keys.",
    "operations": "Inspect, resume and close operations.",
    "limits": "See and reset rate-limit counts.",
    "runbook": "Print what to do about an error code.",
    "worker": "Run operations in a separate process.",
}

# The sample service imports these packages, and the library does not depend on them.
_NEEDED_BY_SAMPLE = ("alembic", "jwt", "uvicorn")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        for module in _NEEDED_BY_SAMPLE if cmd_name in ("demo", "new") else ():
            import_extra(module, "sample")
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with one_line_errors():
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
