"""How the operator's commands are told which database to use."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def pass_service(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--app` and `--database`, and hand the command the service that they name."""

    @click.option("--app", metavar="MODULE:NAME", help="Use this app's database and settings.")
    @click.option("--database", metavar="URL", help="Use this database, not APP_DATABASE_URL.")
    @wraps(command)
    def with_service(app: str | None, database: str | None, **options: Any) -> None:
        from surefoot.cli.loading import load_service
        from surefoot.facade import Surefoot

        if app and database:
            raise click.UsageError("Give --app or --database, not both.")
        service = load_service(app) if app else Surefoot(database)._service
        try:
            command(service, **options)
        finally:
            service.close()

    return with_service
