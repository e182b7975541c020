"""`surefoot operations`: what an operator does to operations."""

import click
from pydantic_core import from_json

from surefoot.cli.lookup import open_runtime, show_time
from surefoot.cli.options import pass_service
from surefoot.operations import operators
from surefoot.operations.journal import UNDOING, StepState, derived_key
from surefoot.operations.operators import Details, Summary
from surefoot.operations.states import OperationStatus
from surefoot.runtime import Runtime
from surefoot.service import Service

_CHANGED = "The operation changed just now; look again."


@click.group("operations", epilog="Example: surefoot operations list --unknown")
def command() -> None:
    """List operations, and resume or close those that wait for you."""


@command.command("list", epilog="Example: surefoot operations list --unknown --app main:app")
@click.option("--unknown", is_flag=True, help="Only those that wait for an operator.")
@click.option("--status", type=click.Choice(OperationStatus, case_sensitive=False))
@click.option("--name", default="", help="Only this one: orders.place.")
@click.option("--limit", type=click.IntRange(1, 10**6), default=50, show_default=True)
@pass_service
def list_(service: Service, unknown: bool, status: str | None, name: str, limit: int) -> None:
    """Print the newest operations."""
    if unknown and status:
        raise click.UsageError("Give --unknown or --status, not both.")
    transact = open_runtime(service).pools.main.transact_here
    found = transact(operators.list_newest, name.strip(), status or "", unknown, limit + 1)
    for summary in found[:limit]:
        click.echo(_line(summary))
    if not found or len(found) > limit:
        click.echo("There are more; raise --limit." if found else "There is none.", err=True)


@command.command(epilog="Example: surefoot operations show 01JB8Z5N3XKQ4W7R2M9T6V1C0D")
@click.argument("id")
@pass_service
def show(service: Service, id: str) -> None:
    """Print an operation's input, and each step with its tries and its last error."""
    runtime, details = _read(service, id)
    lines = [_line(details.summary)]
    if details.starter is not None and details.input is not None:
        lines += [f"caller: {details.starter.caller}", f"input: {details.input.decode()}"]
    if error := details.outcome.get("error"):
        lines.append(f"error: {error['code']}")
    for record in details.steps.values():
        if record.id == UNDOING:
            lines.append(f"undoing, because of {(record.failure or {}).get('code')}")
            continue
        state = "unclear" if record.is_unclear else record.state
        lines.append(f"{record.id}: {state}, tries {record.tries}")
        if record.is_unclear or record.failure:
            key = derived_key(runtime.keyring, details.summary.id, record.id)
            lines.append(f"  derived key: {key}")
        lines += [f"  last error: {record.last_error}"] if record.last_error else []
        lines += [f"  result: {record.result}"] if record.result else []
    if details.summary.is_unknown:
        lines.append(f"{details.outcome['need'][1]} Resume or close the operation.")
    for line in lines:
        # A client's or a provider's text must not steer the terminal, or pass for a line of ours.
        click.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


@command.command(epilog="""Example: surefoot operations resume 01JB8Z… --result '"ch_17"'""")
@click.argument("id")
@click.option("--result", metavar="JSON", help="Accept the step as done, with this result.")
@pass_service
def resume(service: Service, id: str, result: str | None) -> None:
    """Go on with an operation whose outcome is unknown, by running that step again.

    Ask the provider first. If the step did take effect, pass its --result instead.
    """
    runtime, details = _read(service, id, must_be_unknown=True)
    step = details.outcome["need"][0]
    if result is not None:
        if step is None:
            raise click.UsageError("No step is unknown, so --result has nothing to stand for.")
        try:
            from_json(result.encode())
        except ValueError as error:
            raise click.UsageError(f"--result is not JSON: {error}. Text needs quotes.") from None
    arguments = runtime.keyring, details, result, service.clock.now()
    if not runtime.pools.main.transact_here(operators.resume, *arguments):
        raise click.ClickException(_CHANGED)
    if result is not None:
        click.echo(f"Resumed, with {step} accepted as done.")
    elif step in details.steps and details.steps[step].state == StepState.DONE:
        click.echo(f"Resumed. {step} is done, so it keeps its result and does not run again.")
    else:
        click.echo("Resumed.")


@command.command(epilog="Example: surefoot operations close 01JB8Z5N3XKQ4W7R2M9T6V1C0D")
@click.argument("id")
@pass_service
def close(service: Service, id: str) -> None:
    """Leave an operation FAILED for good, once you have put things right. Nothing is undone."""
    runtime, details = _read(service, id, must_be_unknown=True)
    if not runtime.pools.main.transact_here(operators.close, details):
        raise click.ClickException(_CHANGED)
    click.echo("Closed.")


def _read(service: Service, id: str, *, must_be_unknown: bool = False) -> tuple[Runtime, Details]:
    runtime = open_runtime(service)
    id = id.strip().rpartition("/")[2].upper()
    if (details := runtime.pools.main.transact_here(operators.read, runtime.keyring, id)) is None:
        raise click.ClickException("There is no such operation. A finished one is kept for 7 days.")
    if must_be_unknown and not details.summary.is_unknown:
        raise click.ClickException(f"It is {details.summary.status}, and waits for no operator.")
    return runtime, details


def _line(summary: Summary) -> str:
    note = ", waits for an operator" if summary.is_unknown else ""
    note += f", until {show_time(summary.wake_at)}" if summary.wake_at else ""
    return f"{summary.id}  {show_time(summary.created_at)}  {summary.name}  {summary.status}{note}"
