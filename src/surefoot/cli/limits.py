"""`surefoot limits`: see and reset what a caller or an address has used."""

from typing import Any

import click

from surefoot.app import usage_of
from surefoot.cli.shared import caller_options, combined, open_runtime, pass_service
from surefoot.core.caller import Caller
from surefoot.core.limits import format_reset
from surefoot.ratelimit.usage import Usage
from surefoot.service import Service


@click.group("limits", epilog="Example: surefoot limits show --caller 42")
def command() -> None:
    """See and reset rate-limit counts."""


_selection_options = combined(
    caller_options,
    click.option("--org", help="The organisation of a Caller of the kind api_key."),
    click.option(
        "--address", metavar="IP", help="An anonymous client, in place of --caller. Needs --route."
    ),
    click.option(
        "--route", metavar="TEMPLATE", help="The route that --address calls, as in /v1/login."
    ),
    click.option("--name", help="Only this limit: default, 'GET /v1/orders', or your own name."),
)


@command.command(epilog="Example: surefoot limits show --caller 42 --tenant acme")
@_selection_options
@pass_service
def show(service: Service, **selected: Any) -> None:
    """Print how much of each limit is used, and when the count resets."""
    for usage in _read(service, reset=False, **selected):
        until = format_reset(usage.reset.timestamp())
        click.echo(f"{usage.name}: {usage.used:,} used per {usage.window}, until {until}")


@command.command(epilog="Example: surefoot limits reset --address 203.0.113.7 --route /v1/login")
@_selection_options
@pass_service
def reset(service: Service, **selected: Any) -> None:
    """Set the counts to zero. Every worker admits the caller again within a second."""
    for usage in _read(service, reset=True, **selected):
        click.echo(f"{usage.name}: reset from {usage.used:,} per {usage.window}")


def _read(
    service: Service,
    *,
    caller: str | None,
    tenant: str | None,
    kind: str,
    org: str | None,
    **selected: Any,
) -> list[Usage]:
    open_runtime(service)
    try:
        principal = None if caller is None else Caller(caller, tenant, kind, org)
        usages = service.portal.call(usage_of(service, principal, **selected))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not usages:
        raise click.ClickException(
            "Nothing is counted for this caller or address. Check that the other options, "
            "APP_RATE_LIMIT_STORE and APP_RATE_LIMIT_ALGORITHM match the service's."
        )
    return usages
