"""Opening the service for an operator."""

from datetime import UTC, datetime

import click

from surefoot.db import migrations
from surefoot.runtime import Runtime
from surefoot.service import Service


def open_runtime(service: Service) -> Runtime:
    """Unlike a server's start, it makes no database and no table: a typo must not look empty."""
    database = service.database
    if not database.backend.exists():
        raise click.ClickException(f"There is no database at {database.backend.url.database}.")
    if database.sync_runner.transact_here(migrations.stored_version) != migrations.LATEST:
        raise click.ClickException(
            "Surefoot's tables are missing or out of date; check the URL, or run "
            "`surefoot migrate`."
        )
    return service.portal.call(service.runtime())


def show_time(milliseconds: float) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
