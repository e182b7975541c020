"""`surefoot operations`: inspect operations, and act on those that need an operator."""

import time
from collections.abc import Iterator
from typing import Any

import click
from pydantic_core import from_json, to_json

from surefoot.app import operations_of, sync_session_of
from surefoot.cli.shared import format_time, limit_option, open_runtime, pass_service
from surefoot.operations.api import Operations
from surefoot.operations.states import OperationStatus
from surefoot.operations.views import Operation, OperationStep
from surefoot.service import Service

_EXAMPLE_ID = "01JB8Z5N3XKQ4W7R2M9T6V1C0D"
# For how many seconds `send` watches for the operation to take the event.
_WATCH_SECONDS = 5


@click.group("operations", epilog="Example: surefoot operations list --unknown")
def command() -> None:
    """List and inspect operations, and cancel, resume, close or retry them."""


@command.command("list", epilog="Example: surefoot operations list --unknown --app main:app")
@click.option("--unknown", is_flag=True, help="Only operations that wait for an operator.")
@click.option(
    "--status",
    type=click.Choice(OperationStatus, case_sensitive=False),
    help="Only operations with this status.",
)
@click.option("--name", default="", help="Only operations of this name, as in orders.place.")
@click.option("--parent", metavar="ID", help="Only the children of this operation.")
@click.option("--before", metavar="ID", help="Only operations older than this one.")
@limit_option(default=50)
@pass_service
def list_(service: Service, unknown: bool, name: str, limit: int, **filters: Any) -> None:
    """Print the newest operations."""
    if unknown and filters["status"]:
        raise click.UsageError("Give --unknown or --status, not both.")
    filters |= {"name": name.strip() or None, "unknown": unknown or None}
    found = _open(service).list_sync(**filters, limit=limit + 1, details=False)
    for operation in found[:limit]:
        click.echo(_summary(operation))
    if len(found) > limit:
        click.echo(f"There are more; raise --limit, or add --before {found[-2].id}.", err=True)
    elif not found:
        click.echo("No operations found.", err=True)


@command.command(epilog=f"Example: surefoot operations show {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def show(service: Service, id: str) -> None:
    """Print an operation's input, each step with its tries and last error, and its events."""
    for line in _describe(_require(_open(service), id)):
        click.echo(_printable(line))


@command.command(epilog=f"Example: surefoot operations cancel {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def cancel(service: Service, id: str) -> None:
    """Ask an operation to stop, and to undo its steps."""
    operations = _open(service)
    operation = _require(operations, id)
    had_ended = operation.status.is_final
    if not had_ended:
        operation = operations.cancel_sync(operation.id)
    if not operation.status.is_final:
        click.echo("Asked it to stop.")
    elif operation.status is OperationStatus.CANCELLED and not had_ended:
        click.echo("It is CANCELLED.")
    else:
        reason = f"has already ended as {operation.status}"
        if operation.is_unknown:
            reason = "waits for an operator, and may have acted. Resume it or close it"
        raise click.ClickException(f"Nothing was cancelled: the operation {reason}.")


@command.command(epilog="""Example: surefoot operations resume 01JB8Z… --result '"ch_17"'""")
@click.argument("id")
@click.option("--result", metavar="JSON", help="Accept the step as done, with this result.")
@pass_service
def resume(service: Service, id: str, result: str | None) -> None:
    """Resume an operation by running again the step whose outcome is unknown.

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
    """Mark an operation that waits for an operator, or that hangs, as FAILED. Nothing is undone."""
    status = _open(service).close_sync(_id_from(id)).status
    click.echo("Closed." if status is OperationStatus.FAILED else f"It is {status} by now.")


@command.command(epilog=f"Example: surefoot operations retry {_EXAMPLE_ID}")
@click.argument("id")
@pass_service
def retry(service: Service, id: str) -> None:
    """Start a new operation with the input of a failed or cancelled one, and print its id."""
    click.echo(_open(service).retry_sync(_id_from(id)).operation_id)


@command.command(epilog="""Example: surefoot operations send 01JB8Z… paid '{"cents": 500}'""")
@click.argument("id")
@click.argument("name")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--early", is_flag=True, help="Send it though the operation waits for another event.")
@pass_service
def send(service: Service, id: str, name: str, payload: str, early: bool) -> None:
    """Send an operation an event, such as one whose webhook never came.

    Check the payload against the operation's `wait_for` first, as this command cannot. A payload of
    another type fails the operation, unless its code catches the error.
    """
    operations, value = _open(service), _parse("The payload", payload)
    operation = _require(operations, id)
    waits = (step for step in operation.steps if (step.kind, step.state) == ("event", "waiting"))
    wait = None if operation.status.is_final else next(waits, None)
    if wait and wait.name != name and not early:
        raise click.ClickException(
            f"Nothing was sent: the operation waits for the event {wait.name!r}, not {name!r}. "
            "If it will wait for yours later, add --early."
        )
    with sync_session_of(service) as session:
        try:
            is_sent = operations.send_sync(session, operation.id, name, value)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    if not is_sent:
        raise click.ClickException("Nothing was sent: the operation has ended.")
    if wait and wait.name == name:
        click.echo(_watch(operations, operation.id, wait.id))
    else:
        click.echo("Sent. The event is kept until the operation waits for it.")


def _watch(operations: Operations, id: str, wait: str) -> str:
    """Say how the wait took the event. Only a worker knows the type that the payload must have."""
    deadline = time.monotonic() + _WATCH_SECONDS
    while time.monotonic() < deadline:
        for step in _require(operations, id).steps:
            if (step.id, step.state) == (wait, "done"):
                if not step.last_error:
                    return "Sent, and the operation has taken it."
                raise click.ClickException(
                    f"{_printable(step.last_error)} The event is used up, and the operation fails "
                    f"unless its code catches the error. See `operations show {id}`."
                )
        time.sleep(0.2)
    return f"Sent, but not seen to be taken yet. Check with `operations show {id}`."


def _open(service: Service) -> Operations:
    open_runtime(service)
    return operations_of(service)


def _id_from(id: str) -> str:
    """Return the operation's id from an argument that is either the id or the status URL."""
    return id.strip().rpartition("/")[2]


def _require(operations: Operations, id: str) -> Operation:
    if (operation := operations.get_sync(_id_from(id))) is None:
        raise click.ClickException("There is no such operation. A finished one is kept for 7 days.")
    return operation


def _parse(what: str, text: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except ValueError as error:
        raise click.UsageError(f"{what} is not JSON: {error}. Text needs quotes.") from None


def _describe(operation: Operation) -> Iterator[str]:
    yield _summary(operation)
    yield from [f"parent: {operation.parent}"] if operation.parent else []
    if caller := operation.caller:
        parts = {"tenant": caller.tenant, "kind": caller.kind, "org": caller.org}
        yield f"caller: {caller.id}" + "".join(f", {k} {v}" for k, v in parts.items() if v)
    yield f"input: {_json(operation.input)}"
    yield from [f"error: {error.code}: {error.message}"] if (error := operation.error) else []
    for step in operation.steps:
        yield from _describe_step(step)
    yield from [f"undoing, because of {operation.undoing}"] if operation.undoing else []
    for event in operation.events:
        state = "taken" if event.is_taken else "not taken"
        sent_at = format_time(event.sent_at)
        yield f"event {event.name}, sent {sent_at}, {state}: {_json(event.payload)}"
    yield from (f"child: {_summary(child)}" for child in operation.children)
    if operation.is_unknown:
        yield f"{operation.unknown_reason} Resume or close the operation."


def _describe_step(step: OperationStep) -> Iterator[str]:
    facts = ["unclear" if step.is_unclear else step.state]
    facts += [f"tries {step.tries}"] if step.derived_key else []
    facts += [] if step.state in ("done", "failed") else [f"since {format_time(step.began_at)}"]
    yield f"{step.id}: {', '.join(facts)}"
    if step.derived_key and (step.is_unclear or step.state == "failed"):
        yield f"  derived key: {step.derived_key}"
    yield from [f"  last error: {step.last_error}"] if step.last_error else []
    yield from [f"  result: {_json(step.result)}"] if step.result is not None else []


def _summary(operation: Operation) -> str:
    note = ", waits for an operator" if operation.is_unknown else ""
    note += f", paused until {format_time(operation.wakes_at)}" if operation.wakes_at else ""
    created_at = format_time(operation.created_at)
    return f"{operation.id}  {created_at}  {operation.name}  {operation.status}{note}"


def _printable(text: str) -> str:
    """Escape control characters, so that stored text cannot control the terminal or fake a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _json(value: Any) -> str:
    return to_json(value).decode()
