"""What the commands that use a service's database share: their options, and opening it."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import reduce, wraps
from typing import Any

import click

from surefoot.app import Surefoot
from surefoot.cli.loading import load_service
from surefoot.db import migrations
from surefoot.runtime import Runtime
from surefoot.service import Service

Command = Callable[..., None]


def combined(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Combine several click options into one decorator."""
    return lambda command: reduce(lambda done, add: add(done), reversed(decorators), command)


caller_options = combined(
    click.option("--caller", metavar="ID", help="The Caller's id."),
    click.option("--tenant", help="The Caller's tenant, if it has one."),
    click.option("--kind", default="user", show_default=True, help="The Caller's kind."),
    click.option(
        "--realm",
        default="",
        metavar="NAME",
        help="The `authenticate` entry that the caller uses. "
        "Omit it if that entry has always been the first.",
    ),
)


def limit_option(default: int) -> Callable[[Command], Command]:
    """The `--limit` option of a command that prints a list."""
    return click.option(
        "--limit",
        type=click.IntRange(1, 10**6),
        default=default,
        show_default=True,
        help="The most to print.",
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


def open_runtime(service: Service) -> Runtime:
    """Start the service's runtime, after checking that its database and tables exist.

    Unlike a server, a command creates neither: a mistyped URL must not look like an empty service.
    """
    database = service.database
    if not database.backend.exists():
        raise click.ClickException(f"There is no database at {database.backend.url.database}.")
    if database.sync_runner.transact_here(migrations.stored_version) != migrations.LATEST:
        raise click.ClickException(
            "Surefoot's tables are missing or out of date; check the URL, or run "
            "`surefoot migrate`."
        )
    return service.portal.call(service.runtime())


def format_time(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" if moment else "-"
