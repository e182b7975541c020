"""The list of operations, one operation's page, and the actions on it."""

import re
from contextlib import suppress
from typing import Any

from fastapi import HTTPException, Request
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic_core import from_json
from starlette.responses import Response

from surefoot.console import pages
from surefoot.console.pages import CALLER_FIELDS, PAGE_SIZE, api_of, page
from surefoot.operations.api import Operations
from surefoot.operations.states import OperationStatus
from surefoot.operations.views import Operation, OperationStep

# Each action, and the verb with which it is logged.
_ACTIONS = {
    "resume": "resumed",
    "accept": "gave a step's result to",
    "close": "closed",
    "cancel": "cancelled",
    "retry": "retried",
}
_STATUSES = ("unknown", *(status.lower() for status in OperationStatus))
_ID = re.compile(r"[0-9A-Z]{26}")


async def show_list(request: Request) -> Response:
    query = pages.query_of(request, "name", "status", "parent", "before", *CALLER_FIELDS)
    # If an operation's id or status URL was pasted into the name field, go to that operation.
    if _ID.fullmatch(id := query.get("name", "").rpartition("/")[2]):
        return pages.redirect(request, f"/operations/{id}")
    status = query.get("status", "").lower() or None
    try:
        if status not in (None, *_STATUSES):
            raise ValueError(f"The status must be one of: {', '.join(_STATUSES)}.")
        caller = pages.caller_in(query)
    except ValueError as error:
        return page(request, "operations", 400, query=query, operations=[], problem=error)
    found = await api_of(request).operations.list(
        name=query.get("name"),
        status=None if status == "unknown" else status,
        unknown=status == "unknown" or None,
        caller=caller,
        realm=query.get("realm", ""),
        parent=query.get("parent"),
        before=query.get("before"),
        limit=PAGE_SIZE + 1,
        details=False,
    )
    more = len(found) > PAGE_SIZE
    return page(request, "operations", query=query, operations=found[:PAGE_SIZE], more=more)


async def show(request: Request, id: str) -> Response:
    operation = await _require(api_of(request).operations, id)
    timeline = [(step.began_at, "step", step) for step in operation.steps]
    events = [(event.sent_at, "event", event) for event in operation.events]
    # After an action, the page reloads itself until the operation ends or pauses.
    is_active = not operation.status.is_final and not operation.wakes_at
    reloads = is_active and "done" in request.query_params
    return page(
        request,
        "operation",
        200,
        {"Refresh": "2"} if reloads else None,
        reloads=reloads,
        operation=operation,
        step=_unknown_step(operation),
        actions=_available_actions(operation),
        is_parent=_is_parent(operation),
        timeline=sorted([*timeline, *events], key=lambda entry: entry[0]),
    )


async def act(request: Request, id: str, action: str) -> Response:
    """Show the form that confirms an action, or on a POST, perform the action."""
    if action not in _ACTIONS:
        raise HTTPException(404, "The console has no such action.")
    operations = api_of(request).operations
    operation = await _require(operations, id)
    step, form = _unknown_step(operation), await pages.form_of(request)
    # The form records the state that the operator saw. If the operation has changed since, the
    # action is refused.
    seen = f"{operation.unknown_reason} {step and step.updated_at}"
    values = {"operation": operation, "step": step, "action": action, "seen": seen}
    is_post = request.method == "POST"
    if action not in _available_actions(operation) or (is_post and form.get("seen") != seen):
        return page(request, "changed", 409, **values)
    if not is_post:
        return page(request, "act", **values, result=None)

    shown = operation.id
    if action == "accept":
        try:
            result = _parse_result(form.get("result", ""), operation.unknown_schema)
        except ValueError as error:
            return page(request, "act", 400, **values, result=form.get("result"), problem=error)
        await operations.resume(operation.id, result=result)
    elif action == "retry":
        shown = (await operations.retry(operation.id)).operation_id
    else:
        await getattr(operations, action)(operation.id)
    pages.log_action(request, f"{_ACTIONS[action]} the operation {operation.id}")
    return pages.redirect(request, f"/operations/{shown}", done=action)


async def _require(operations: Operations, id: str) -> Operation:
    if (operation := await operations.get(id)) is None:
        raise HTTPException(404, "There is no such operation. A finished one is kept for 7 days.")
    return operation


def _unknown_step(operation: Operation) -> OperationStep | None:
    steps = (step for step in operation.steps if step.kind != "children")
    return next((step for step in steps if step.id == operation.unknown_step), None)


def _is_parent(operation: Operation) -> bool:
    return any(step.kind == "children" for step in operation.steps)


def _available_actions(operation: Operation) -> list[str]:
    if operation.is_unknown:
        return ["accept", "resume", "close"] if _unknown_step(operation) else ["resume", "close"]
    if operation.status.is_final:
        has_succeeded = operation.status is OperationStatus.SUCCEEDED
        return [] if has_succeeded or _is_parent(operation) else ["retry"]
    cancel = ["cancel"] if operation.is_cancellable else []
    return [*cancel, "close"] if operation.status is OperationStatus.RUNNING else cancel


def _parse_result(text: str, schema: dict[str, Any] | None) -> Any:
    """Parse the step result that an operator has typed, and check it against the step's schema."""
    try:
        result = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f'The result is not JSON: {error}. Text needs quotes: "ch_17".') from None
    checker = Draft202012Validator(schema or {}, format_checker=Draft202012Validator.FORMAT_CHECKER)
    # Pydantic allows patterns that Python cannot compile. The worker checks the result again.
    with suppress(re.error):
        if fault := best_match(checker.iter_errors(result)):
            place = f" at {fault.json_path}" if fault.path else ""
            raise ValueError(f"The result does not fit the step's type{place}: {fault.message}.")
    return result
