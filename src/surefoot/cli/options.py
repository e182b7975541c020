"""The options that the operator's commands share: which database, and which caller."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import click

from surefoot.app import Surefoot
from surefoot.cli.loading import load_service

Command = Callable[..., None]


def combined(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several options as one decorator."""
    return lambda command: reduce(lambda done, add: add(done), reversed(decorators), command)


names_a_caller = combined(
    click.option("--caller", metavar="ID", help="The Caller's id."),
    click.option("--tenant", help="The Caller's tenant, if it has one."),
    click.option("--kind", default="user", show_default=True, help="The Caller's kind."),
    click.option(
        "--realm",
        default="",
        metavar="NAME",
        help="The entry of `authenticate` that was used, unless it has always been the first.",
    ),
)


def pass_service(command: Command) -> Command:
    """Add `--app` and `--database`, and hand the command the service that they name."""

    @click.option("--app", metavar="MODULE:NAME", help="Use this app's database and settings.")
    @click.option("--database", metavar="URL", help="Use this database, not APP_DATABASE_URL.")
    @wraps(command)
    def with_service(app: str | None, database: str | None, **options: Any) -> None:
        if app and database:
            raise click.UsageError("Give --app or --database, not both.")
        service = load_service(app) if app else Surefoot(database)._service
        try:
            command(service, **options)
        finally:
            service.close()

    return with_service
