"""`surefoot keys`: inspect, release and delete idempotency keys."""

from typing import Any

import click

from surefoot.app import keys_of
from surefoot.cli.shared import (
    caller_options,
    combined,
    format_time,
    limit_option,
    open_runtime,
    pass_service,
)
from surefoot.core.caller import Caller
from surefoot.idempotency.api import Key, Keys
from surefoot.service import Service


@click.group("keys", epilog="Example: surefoot keys show order-17 --caller 42")
def command() -> None:
    """List, look up, release and reap idempotency keys."""


_key_options = combined(
    click.argument("key", required=False),
    caller_options,
    click.option("--use-case", metavar="NAME", help="Only this use case, as in 'POST /v1/orders'."),
)


@command.command("list", epilog="Example: surefoot keys list --unknown")
@click.option("--unknown", is_flag=True, help="Only keys whose outcome is unknown.")
@limit_option(default=10_000)
@pass_service
def list_(service: Service, unknown: bool, limit: int) -> None:
    """Print the keys that are unknown or hold a stored 5xx: id, time, use case and state."""
    keys = _open(service).list_sync(unknown=unknown or None, limit=limit)
    for key in keys:
        click.echo(f"{key.id}  {format_time(key.created_at)}  {key.use_case}  {key.state}")
    if not keys:
        click.echo("No keys found.", err=True)


@command.command(epilog="Example: surefoot keys show order-17 --caller 42 --tenant acme")
@_key_options
@pass_service
def show(service: Service, **named: Any) -> None:
    """Print the state of a caller's KEY: done, failed, running, unknown, committed or free."""
    for key in _find(service, **named):
        status = f" (status {key.status})" if key.state in ("done", "failed") else ""
        click.echo(
            f"{key.use_case}: {key.state}{status}, "
            f"expiry {format_time(key.expires_at)}, derived key {key.derived_key}"
        )


@command.command(epilog="Example: surefoot keys release order-17 --caller 42")
@_key_options
@click.option("--id", help="In place of KEY and --caller: the id that `keys list` prints.")
@click.option("--force", is_flag=True, help="Release the key even if its request committed rows.")
@pass_service
def release(service: Service, id: str | None, force: bool, **named: Any) -> None:
    """Release a KEY that has an unknown outcome or a stored failure, so that a retry runs again.

    First make sure that the earlier request had no effect, because the retry repeats the work.
    """
    if id is None:
        keys = _find(service, **named)
    elif named["key"] is not None:
        raise click.UsageError("Give KEY or --id, not both.")
    elif listed := _open(service).get_sync(id):
        keys = [listed]
    else:
        raise click.ClickException("No key that is unknown or holds a stored 5xx has this id.")
    if len(keys) > 1:
        names = ", ".join(repr(key.use_case) for key in keys)
        raise click.ClickException(f"The key has several use cases; pick with --use-case: {names}.")
    if keys[0].is_releasable and keys[0].is_committed and not force:
        raise click.ClickException(
            "The key was not released: its rows are committed, so a rerun would write them again. "
            "Pass --force once you have removed them."
        )
    _open(service).release_sync(keys[0], force=force)
    click.echo(f"{keys[0].use_case}: released. The next request with this key runs.")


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


def _open(service: Service) -> Keys:
    open_runtime(service)
    return keys_of(service)


def _find(
    service: Service,
    *,
    key: str | None,
    caller: str | None,
    tenant: str | None,
    kind: str,
    use_case: str | None,
    realm: str,
) -> list[Key]:
    if key is None:
        raise click.UsageError("Missing argument 'KEY'.")
    if not caller:
        raise click.UsageError(
            "Missing option '--caller'." if caller is None else "--caller is empty."
        )
    owner = Caller(caller, tenant, kind)
    if found := _open(service).find_sync(key, owner, use_case=use_case, realm=realm):
        return found
    raise click.ClickException(
        "This caller has no record of the key: it is unused, freed or reaped. "
        "--tenant, --kind, --realm and --use-case must match too."
    )
