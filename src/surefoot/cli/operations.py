"""`surefoot operations`: what an operator does to operations."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click
from pydantic_core import from_json, to_json

from surefoot.app import operations_of, sync_session_of
from surefoot.cli.lookup import open_runtime, show_time
from surefoot.cli.options import pass_service
from surefoot.operations.api import Operations
from surefoot.operations.states import OperationStatus
from surefoot.operations.views import Operation, OperationStep
from surefoot.service import Service

_EXAMPLE_ID = "01JB8Z5N3XKQ4W7R2M9T6V1C0D"


@click.group("operations", epilog="Example: surefoot operations list --unknown")
def command() -> None:
    """List operations, look into one, and cancel, resume, close or retry it."""


@command.command("list", epilog="Example: surefoot operations list --unknown --app main:app")
@click.option("--unknown", is_flag=True, help="Only those that wait for an operator.")
@click.option("--status", type=click.Choice(OperationStatus, case_sensitive=False))
@click.option("--name", default="", help="Only this one: orders.place.")
@click.option("--parent", metavar="ID", help="Only the children of this operation.")
@click.option("--before", metavar="ID", help="Only those that are older than this one.")
@click.option("--limit", type=click.IntRange(1, 10**6), default=50, show_default=True)
@pass_service
def list_(service: Service, unknown: bool, name: str, limit: int, **filters: Any) -> None:
    """Print the newest operations."""
    if unknown and filters["status"]:
        raise click.UsageError("Give --unknown or --status, not both.")
    filters |= {"name": name.strip() or None, "unknown": unknown or None}
    found = _open(service).list_sync(**filters, limit=limit + 1, details=False)
    for operation in found[:limit]:
        click.echo(_line(operation))
    if len(found) > limit:
        click.echo(f"There are more; raise --limit, or add --before {found[-2].id}.", err=True)
    elif not found:
        click.echo("There is none.", err=True)


@command.command(epilog=f"Example: surefoot operations show {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def show(service: Service, id: str) -> None:
    """Print an operation's input, each step with its tries and last error, and its events."""
    for line in _describe(_require(_open(service), id)):
        # A client's or a provider's text must not steer the terminal, or pass for a line of ours.
        click.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


@command.command(epilog=f"Example: surefoot operations cancel {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def cancel(service: Service, id: str) -> None:
    """Ask an operation to stop, and to undo its steps."""
    status = _open(service).cancel_sync(_bare(id)).status
    click.echo(f"It is {status}." if status.is_final else "Asked it to stop.")


@command.command(epilog="""Example: surefoot operations resume 01JB8Z… --result '"ch_17"'""")
@click.argument("id")
@click.option("--result", metavar="JSON", help="Accept the step as done, with this result.")
@pass_service
def resume(service: Service, id: str, result: str | None) -> None:
    """Go on with an operation whose outcome is unknown, by running that step again.

    Ask the provider first. If the step did take effect, pass its --result instead.
    """
    operations = _open(service)
    before = _require(operations, id)
    step = before.unknown_step
    if result is not None:
        operations.resume_sync(before.id, result=_parse("--result", result))
        click.echo(f"Resumed, with {step} accepted as done.")
        return
    operations.resume_sync(before.id)
    is_done = any(each.id == step and each.state == "done" for each in before.steps)
    note = f" {step} is done, so it keeps its result and does not run again." if is_done else ""
    click.echo(f"Resumed.{note}")


@command.command(epilog=f"Example: surefoot operations close {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def close(service: Service, id: str) -> None:
    """End an operation that waits for you, or that hangs, as FAILED. Nothing is undone."""
    status = _open(service).close_sync(_bare(id)).status
    click.echo("Closed." if status is OperationStatus.FAILED else f"It is {status} by now.")


@command.command(epilog=f"Example: surefoot operations retry {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def retry(service: Service, id: str) -> None:
    """Start a failed or cancelled operation anew with its input, and print the new id."""
    click.echo(_open(service).retry_sync(_bare(id)).operation_id)


@command.command(epilog="""Example: surefoot operations send 01JB8Z… paid '{"cents": 500}'""")
@click.argument("id")
@click.argument("name")
@click.argument("payload", metavar="[JSON]", default="null")
@pass_service
def send(service: Service, id: str, name: str, payload: str) -> None:
    """Send an operation an event, such as one whose webhook never came."""
    operations, value = _open(service), _parse("The payload", payload)
    with sync_session_of(service) as session:
        try:
            is_sent = operations.send_sync(session, _bare(id), name, value)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    if not is_sent:
        raise click.ClickException("The operation has ended, or does not exist.")
    click.echo("Sent.")


def _open(service: Service) -> Operations:
    open_runtime(service)
    return operations_of(service)


def _bare(id: str) -> str:
    """Take a status URL for its id."""
    return id.strip().rpartition("/")[2]


def _require(operations: Operations, id: str) -> Operation:
    if (operation := operations.get_sync(_bare(id))) is None:
        raise click.ClickException("There is no such operation. A finished one is kept for 7 days.")
    return operation


def _parse(what: str, text: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except ValueError as error:
        raise click.UsageError(f"{what} is not JSON: {error}. Text needs quotes.") from None


def _describe(operation: Operation) -> Iterator[str]:
    yield _line(operation)
    yield from [f"parent: {operation.parent}"] if operation.parent else []
    yield f"caller: {operation.caller}"
    yield f"input: {_json(operation.input)}"
    yield from [f"error: {operation.error.code}"] if operation.error else []
    for step in operation.steps:
        yield from _describe_step(step)
    yield from [f"undoing, because of {operation.undoing}"] if operation.undoing else []
    for event in operation.events:
        state = "taken" if event.is_taken else "not taken"
        yield f"event {event.name}, sent {_time(event.sent_at)}, {state}: {_json(event.payload)}"
    yield from (f"child: {_line(child)}" for child in operation.children)
    if operation.is_unknown:
        yield f"{operation.unknown_reason} Resume or close the operation."


def _describe_step(step: OperationStep) -> Iterator[str]:
    facts = ["unclear" if step.is_unclear else step.state]
    facts += [f"tries {step.tries}"] if step.derived_key else []
    facts += [] if step.state in ("done", "failed") else [f"since {_time(step.began_at)}"]
    yield f"{step.id}: {', '.join(facts)}"
    if step.derived_key and (step.is_unclear or step.state == "failed"):
        yield f"  derived key: {step.derived_key}"
    yield from [f"  last error: {step.last_error}"] if step.last_error else []
    yield from [f"  result: {_json(step.result)}"] if step.result is not None else []


def _line(operation: Operation) -> str:
    note = ", waits for an operator" if operation.is_unknown else ""
    note += f", until {_time(operation.wakes_at)}" if operation.wakes_at else ""
    return (
        f"{operation.id}  {_time(operation.created_at)}  {operation.name}  {operation.status}{note}"
    )


def _time(moment: datetime) -> str:
    return show_time(moment.timestamp() * 1000)


def _json(value: Any) -> str:
    return to_json(value).decode()
