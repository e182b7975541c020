"""`surefoot keys`: what an operator does to idempotency keys."""

from typing import Any

import click

from surefoot.cli.lookup import Entry, look_up, open_runtime, show_time
from surefoot.cli.options import combined, names_a_caller, pass_service
from surefoot.core.caller import Caller
from surefoot.idempotency import records
from surefoot.idempotency.keys import parse_key
from surefoot.idempotency.unknown import UnknownKey, find_unknown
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
    """List, look up, release and reap idempotency keys."""


_names_a_key = combined(
    click.argument("key", required=False),
    names_a_caller,
    click.option("--use-case", metavar="NAME", help="Only this one: 'POST /v1/orders'."),
)


@command.command("list", epilog="Example: surefoot keys list --unknown")
@click.option("--unknown", is_flag=True, help="Those whose outcome is unknown. Required.")
@pass_service
def list_(service: Service, unknown: bool) -> None:
    """Print the keys that wait for an operator: id, time, use case and state."""
    if not unknown:
        raise click.UsageError("Only keys whose outcome is unknown are listed; pass --unknown.")
    keys = _unknown(service)
    for key in keys:
        click.echo(f"{key.id}  {show_time(key.created_at)}  {key.scope.use_case}  {key.state}")
    if not keys:
        click.echo("There is none.", err=True)


@command.command(epilog="Example: surefoot keys show order-17 --caller 42 --tenant acme")
@_names_a_key
@pass_service
def show(service: Service, **named: Any) -> None:
    """Print the state of a caller's KEY: done, running, unknown, committed or expired."""
    for entry in _find(service, **named):
        record = entry.record
        status = f" (status {record.status})" if entry.state == "done" else ""
        expiry = show_time(service.clock.now() * 1000 + record.expires_in)
        click.echo(
            f"{entry.key.scope.use_case}: {entry.state}{status}, "
            f"expiry {expiry}, derived key {entry.key.derived()}"
        )


@command.command(epilog="Example: surefoot keys release order-17 --caller 42")
@_names_a_key
@click.option("--id", help="In place of KEY and --caller: the id that `keys list` prints.")
@click.option("--force", is_flag=True, help="Release it although its rows are committed.")
@pass_service
def release(service: Service, id: str | None, force: bool, **named: Any) -> None:
    """Let a KEY whose outcome is unknown run again.

    Make sure first that the earlier request left no effect, as the next one repeats the work.
    """
    if id is None:
        entry, *others = _find(service, **named)
        if others:
            names = ", ".join(repr(each.key.scope.use_case) for each in [entry, *others])
            raise click.ClickException(
                f"The key has several use cases; pick with --use-case: {names}."
            )
        scope, owner, state = entry.key.scope, entry.record.owner, entry.state
    elif named["key"] is not None:
        raise click.UsageError("Give KEY or --id, not both.")
    elif key := {key.id: key for key in _unknown(service)}.get(id.strip().lower()):
        scope, owner, state = key.scope, key.owner, key.state
    else:
        raise click.ClickException("No key whose outcome is unknown has this id.")
    if state != "unknown" and not (force and state == "committed"):
        raise click.ClickException(f"The key was not released: {_NOT_RELEASED[state]}.")
    # Only that owner's unfinished record goes, so a result or a rerun that came since is safe.
    if not service.blocking_runtime().pools.own.transact_here(records.free, scope, owner, force):
        raise click.ClickException("The key was not released: it changed just now; look again.")
    click.echo(f"{scope.use_case}: released. The next request with this key runs.")


@command.command(epilog="Example: surefoot keys reap --app main:app")
@pass_service
def reap(service: Service) -> None:
    """Delete expired keys and their stored responses. A running service does this by itself."""
    runtime, total = open_runtime(service), 0
    while deleted := service.portal.call(runtime.keys.reap()):
        total += deleted
        click.echo(f"{total:,} so far", err=True)
    click.echo(f"Expired keys deleted: {total:,}.")


def _unknown(service: Service) -> list[UnknownKey]:
    runtime = open_runtime(service)
    return service.portal.call(find_unknown(runtime.pools.own, runtime.leases))


def _find(
    service: Service,
    *,
    key: str | None,
    caller: str | None,
    tenant: str | None,
    kind: str,
    use_case: str | None,
    realm: str,
) -> list[Entry]:
    if key is None:
        raise click.UsageError("Missing argument 'KEY'.")
    if not caller:
        raise click.UsageError(
            "Missing option '--caller'." if caller is None else "--caller is empty."
        )
    runtime = open_runtime(service)
    found = look_up(runtime, Caller(caller, tenant, kind), realm, parse_key([key]), use_case)
    if entries := service.portal.call(found):
        return entries
    raise click.ClickException(
        "This caller has no record of the key: it is unused, freed, reaped or not yet committed. "
        "--tenant, --kind, --realm and --use-case must match too."
    )
