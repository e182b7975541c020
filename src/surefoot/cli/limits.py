"""`surefoot limits`: see and reset what a caller or an address has used."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from surefoot.cli.options import pass_service
from surefoot.core.caller import Caller
from surefoot.core.limits import format_reset

if TYPE_CHECKING:
    from surefoot.service import Service


@click.group("limits", epilog="Example: surefoot limits show --caller 42")
def command() -> None:
    """See and reset rate-limit counts."""


def _selects_counts(function: Callable[..., None]) -> Callable[..., None]:
    parameters = [
        click.option("--caller", metavar="ID", help="The Caller's id."),
        click.option("--tenant", help="The Caller's tenant, if it has one."),
        click.option("--kind", default="user", show_default=True, help="The Caller's kind."),
        click.option("--org", help="The organisation of a Caller of the kind api_key."),
        click.option(
            "--realm",
            default="",
            metavar="NAME",
            help="The entry of `authenticate` that was used, unless it has always been the first.",
        ),
        click.option("--address", metavar="IP", help="In place of a caller; it needs --route."),
        click.option("--route", metavar="TEMPLATE", help="What the address calls: /v1/login."),
        click.option(
            "--name", help="Only this limit: default, 'GET /v1/orders', or your own name."
        ),
    ]
    for parameter in reversed(parameters):
        function = parameter(function)
    return function


@command.command(epilog="Example: surefoot limits show --caller 42 --tenant acme")
@_selects_counts
@pass_service
def show(service: "Service", **selected: Any) -> None:
    """Print how much of each limit is used, and when that falls."""
    for usage in _read(service, reset=False, **selected):
        until = format_reset(usage.reset.timestamp())
        click.echo(f"{usage.name}: {usage.used:,} used per {usage.window}, until {until}")


@command.command(epilog="Example: surefoot limits reset --address 203.0.113.7 --route /v1/login")
@_selects_counts
@pass_service
def reset(service: "Service", **selected: Any) -> None:
    """Set the counts to zero. Every worker admits the caller again within a second."""
    for usage in _read(service, reset=True, **selected):
        click.echo(f"{usage.name}: reset from {usage.used:,} per {usage.window}")


def _read(
    service: "Service",
    *,
    caller: str | None,
    tenant: str | None,
    kind: str,
    org: str | None,
    **selected: Any,
) -> list[Any]:
    from surefoot.cli.lookup import open_runtime
    from surefoot.facade import usage_of

    open_runtime(service)
    try:
        principal = None if caller is None else Caller(caller, tenant, kind, org)
        usages = service.portal.call(usage_of(service, principal, **selected))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not usages:
        raise click.ClickException(
            "Nothing is counted for them. The other options, APP_RATE_LIMIT_STORE and "
            "APP_RATE_LIMIT_ALGORITHM must match the service's too."
        )
    return usages
