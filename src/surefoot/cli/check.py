"""`surefoot check`: list an app's routes, and fail if one breaks a rule. It is meant for CI."""

import logging
import shlex
from pathlib import Path

import click

from surefoot.check.routes import find_routes, tabulate
from surefoot.check.rules import find_drift, find_faults
from surefoot.cli.loading import load_installed
from surefoot.cli.openapi import SNAPSHOT_FILE
from surefoot.core.logs import logger
from surefoot.openapi.snapshot import read_snapshot, take_snapshot


@click.command("check", epilog="Example: surefoot check main:app --snapshot openapi.json")
@click.argument("app")
@click.option(
    "--snapshot",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"The committed OpenAPI document.  [default: {SNAPSHOT_FILE}, if it exists]",
)
@click.pass_context
def command(context: click.Context, app: str, snapshot: Path | None) -> None:
    """List an app's routes and their faults. Exits with 1 if there are any."""
    # Silence the start-up warnings, because the check reports the same problems as faults.
    level = logger.level
    context.call_on_close(lambda: logger.setLevel(level))
    logger.setLevel(logging.ERROR)

    installed = load_installed(app)
    routes = list(find_routes(installed))
    if snapshot is None and SNAPSHOT_FILE.exists():
        snapshot = SNAPSHOT_FILE
    drift = []
    if snapshot is not None:
        drift = list(find_drift(routes, read_snapshot(snapshot), take_snapshot(installed)))
    faults = [*find_faults(routes), *drift]

    click.echo(tabulate(routes) + "\n")
    for fault in faults:
        click.echo(f"{fault.where} [{fault.rule}] {fault.message}")
    write = shlex.join(["surefoot", "openapi", app, *(["-o", str(snapshot)] if snapshot else [])])
    if snapshot is None:
        click.echo(f"There is no snapshot to compare with. To make one: {write}")
    if drift:
        click.echo(f"To accept the changes: {write}")
    if len(faults) > len(drift):
        click.echo('To waive a rule for one route: dependencies=[policy(waive="<rule>")]')
    click.echo(f"{len(faults) or 'No'} fault{'' if len(faults) == 1 else 's'}.")
    context.exit(1 if faults else 0)
