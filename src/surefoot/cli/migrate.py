"""`surefoot migrate`: bring the library's tables up to date."""

import click

from surefoot.cli.shared import pass_service
from surefoot.db import migrations
from surefoot.service import Service


@click.command("migrate", epilog="Example: surefoot migrate --app main:app --sql > surefoot.sql")
@click.option("--sql", is_flag=True, help="Print the statements, without connecting.")
@click.option(
    "--after",
    type=click.IntRange(0),
    metavar="VERSION",
    help="With --sql: the storage version that the database has already.",
)
@pass_service
def command(service: Service, sql: bool, after: int | None) -> None:
    """Create or upgrade Surefoot's own tables."""
    database, latest = service.database, migrations.LATEST
    if after is not None and not (sql and after <= latest):
        raise click.UsageError(f"--after goes with --sql, and is at most {latest}.")
    if sql:
        statements = migrations.statements(database.backend, after or 0)
        click.echo("\n\n".join(["BEGIN;", *statements, "COMMIT;"]))
        return
    found = migrations.migrate(database.sync_runner, database.backend, allowed=True)
    if found == latest:
        click.echo(f"Storage version {latest} is up to date.")
    else:
        click.echo(f"Migrated from storage version {found} to {latest}.")
