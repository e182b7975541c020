"""`surefoot keys`: what an operator does to idempotency keys."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from surefoot.cli.options import pass_service
from surefoot.core.caller import Caller

if TYPE_CHECKING:
    from surefoot.cli.lookup import Entry
    from surefoot.runtime import Runtime
    from surefoot.service import Service

_NOT_RELEASED = {
    "done": "it is done, and a retry gets its result",
    "committed": "its rows are committed, so a rerun would write them again. Pass --force once "
    "you have removed them",
    "running": "it is still running",
    "expired": "it has expired, so it is free already",
}


@click.group("keys", epilog="Example: surefoot keys show order-17 --caller 42")
def command() -> None:
    """Look up, release and reap idempotency keys."""


def _names_a_key(function: Callable[..., None]) -> Callable[..., None]:
    parameters = [
        click.argument("key"),
        click.option("--caller", required=True, metavar="ID", help="The Caller's id."),
        click.option("--tenant", help="The Caller's tenant, if it has one."),
        click.option("--kind", default="user", show_default=True, help="The Caller's kind."),
        click.option("--use-case", metavar="NAME", help="Only this one: 'POST /v1/orders'."),
        click.option(
            "--realm",
            default="",
            metavar="NAME",
            help="The entry of `authenticate` that was used, unless it has always been the first.",
        ),
    ]
    for parameter in reversed(parameters):
        function = parameter(function)
    return function


@command.command(epilog="Example: surefoot keys show order-17 --caller 42 --tenant acme")
@_names_a_key
@pass_service
def show(service: "Service", **named: Any) -> None:
    """Print the state of a caller's KEY: done, running, unknown, committed or expired."""
    for entry in _find(service, _start(service), **named):
        record = entry.record
        status = f" (status {record.status})" if entry.state == "done" else ""
        expiry = datetime.fromtimestamp(service.clock.now() + record.expires_in / 1000, UTC)
        click.echo(
            f"{entry.key.scope.use_case}: {entry.state}{status}, "
            f"expiry {expiry:%Y-%m-%dT%H:%M:%SZ}, derived key {entry.key.derived()}"
        )


@command.command(epilog="Example: surefoot keys release order-17 --caller 42")
@_names_a_key
@click.option("--force", is_flag=True, help="Release it although its rows are committed.")
@pass_service
def release(service: "Service", force: bool, **named: Any) -> None:
    """Let a KEY whose outcome is unknown run again.

    Make sure first that the earlier request left no effect, as the next one repeats the work.
    """
    from surefoot.idempotency import records

    runtime = _start(service)
    entry, *others = _find(service, runtime, **named)
    if others:
        names = ", ".join(repr(each.key.scope.use_case) for each in [entry, *others])
        raise click.ClickException(f"The key has several use cases; pick with --use-case: {names}.")
    if entry.state != "unknown" and not (force and entry.state == "committed"):
        raise click.ClickException(f"The key was not released: {_NOT_RELEASED[entry.state]}.")
    # Only that owner's unfinished record goes, so a result or a rerun that came since is safe.
    if not runtime.pools.own.transact_here(
        records.free, entry.key.scope, entry.record.owner, force
    ):
        raise click.ClickException("The key was not released: it changed just now; look again.")
    click.echo(f"{entry.key.scope.use_case}: released. The next request with this key runs.")


@command.command(epilog="Example: surefoot keys reap --app main:app")
@pass_service
def reap(service: "Service") -> None:
    """Delete expired keys and their stored responses. A running service does this by itself."""
    runtime, total = _start(service), 0
    while deleted := service.portal.call(runtime.keys.reap()):
        total += deleted
        click.echo(f"{total:,} so far", err=True)
    click.echo(f"Expired keys deleted: {total:,}.")


def _start(service: "Service") -> "Runtime":
    """Unlike a server's start, it makes no database and no table: a typo must not look empty."""
    from surefoot.db import migrations

    database = service.database
    if not database.backend.exists():
        raise click.ClickException(f"There is no database at {database.backend.url.database}.")
    if database.sync_runner.transact_here(migrations.stored_version) != migrations.LATEST:
        raise click.ClickException(
            "Surefoot's tables are missing or out of date; check the URL, or run "
            "`surefoot migrate`."
        )
    return service.portal.call(service.runtime())


def _find(
    service: "Service",
    runtime: "Runtime",
    *,
    key: str,
    caller: str,
    tenant: str | None,
    kind: str,
    use_case: str | None,
    realm: str,
) -> list["Entry"]:
    from surefoot.cli.lookup import look_up
    from surefoot.idempotency.keys import parse_key

    if not caller:
        raise click.UsageError("--caller is empty.")
    found = look_up(runtime, Caller(caller, tenant, kind), realm, parse_key([key]), use_case)
    if entries := service.portal.call(found):
        return entries
    raise click.ClickException(
        "This caller has no record of the key: it is unused, freed, reaped or not yet committed. "
        "--tenant, --kind, --realm and --use-case must match too."
    )
