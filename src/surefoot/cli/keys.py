"""`surefoot keys`: what an operator does to idempotency keys."""

from typing import Any

import click

from surefoot.cli.lookup import open_runtime, show_time
from surefoot.cli.options import combined, names_a_caller, pass_service
from surefoot.core.caller import Caller
from surefoot.idempotency import operators
from surefoot.idempotency.keys import ScopedKey, parse_key
from surefoot.idempotency.operators import FoundKey
from surefoot.service import Service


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
    """Print the state of a caller's KEY: done, failed, running, unknown, committed or free."""
    for scoped, key in _find(service, **named):
        has_status = key.record is not None and key.state in ("done", "failed")
        status = f" (status {key.record.status})" if key.record and has_status else ""
        expiry = show_time(service.clock.now() * 1000 + key.claim.expires_in)
        click.echo(
            f"{key.scope.use_case}: {key.state}{status}, "
            f"expiry {expiry}, derived key {scoped.derived()}"
        )


@command.command(epilog="Example: surefoot keys release order-17 --caller 42")
@_names_a_key
@click.option("--id", help="In place of KEY and --caller: the id that `keys list` prints.")
@click.option("--force", is_flag=True, help="Release it although its rows are committed.")
@pass_service
def release(service: Service, id: str | None, force: bool, **named: Any) -> None:
    """Let a KEY run again whose outcome is unknown, or whose failure is stored.

    Make sure first that the earlier request left no effect, as the next one repeats the work.
    """
    if id is None:
        keys = [key for _, key in _find(service, **named)]
    elif named["key"] is not None:
        raise click.UsageError("Give KEY or --id, not both.")
    elif not (keys := [key for key in _unknown(service) if key.id == id.strip().lower()]):
        raise click.ClickException("No key whose outcome is unknown has this id.")
    if len(keys) > 1:
        names = ", ".join(repr(key.scope.use_case) for key in keys)
        raise click.ClickException(f"The key has several use cases; pick with --use-case: {names}.")
    if reason := keys[0].why_not_release(force):
        raise click.ClickException(f"The key was not released: {reason}.")
    if not service.portal.call(operators.release(open_runtime(service).keys, keys[0])):
        raise click.ClickException("The key was not released: it changed just now; look again.")
    click.echo(f"{keys[0].scope.use_case}: released. The next request with this key runs.")


@command.command(epilog="Example: surefoot keys reap --app main:app")
@pass_service
def reap(service: Service) -> None:
    """Delete expired keys and their stored responses. A running service does this by itself."""
    runtime, total = open_runtime(service), 0
    while service.portal.call(runtime.keys.reap_claims()):
        pass
    while deleted := service.portal.call(runtime.keys.reap_records()):
        total += deleted
        click.echo(f"{total:,} so far", err=True)
    click.echo(f"Expired keys deleted: {total:,}.")


def _unknown(service: Service) -> list[FoundKey]:
    return service.portal.call(operators.find_unknown(open_runtime(service).keys))


def _find(
    service: Service,
    *,
    key: str | None,
    caller: str | None,
    tenant: str | None,
    kind: str,
    use_case: str | None,
    realm: str,
) -> list[tuple[ScopedKey, FoundKey]]:
    if key is None:
        raise click.UsageError("Missing argument 'KEY'.")
    if not caller:
        raise click.UsageError(
            "Missing option '--caller'." if caller is None else "--caller is empty."
        )
    runtime = open_runtime(service)
    named = Caller(caller, tenant, kind), realm, parse_key([key]), use_case
    found = operators.find_key(runtime.keys, runtime.keyring, *named)
    if entries := service.portal.call(found):
        return entries
    raise click.ClickException(
        "This caller has no record of the key: it is unused, freed or reaped. "
        "--tenant, --kind, --realm and --use-case must match too."
    )
