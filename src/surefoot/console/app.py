"""The console as a FastAPI app: its routes, its access checks and its error page."""

from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response

from surefoot.console import keys, limits, operations, overview
from surefoot.console.access import Guard, refuse_other_sites
from surefoot.console.pages import Api, page
from surefoot.core.errors import ApiError
from surefoot.db.faults import explain
from surefoot.web.policy import Policy, PolicyMarker

_ROUTES: list[tuple[str, Any, list[str]]] = [
    ("/", overview.show, ["GET"]),
    ("/operations", operations.show_list, ["GET"]),
    ("/operations/{id}", operations.show, ["GET"]),
    # For each action, a GET shows a confirmation form, and a POST to the same URL performs it.
    ("/operations/{id}/{action}", operations.act, ["GET", "POST"]),
    ("/keys", keys.show, ["GET"]),
    ("/keys", keys.look_up, ["POST"]),
    ("/keys/{id}/release", keys.release, ["GET", "POST"]),
    ("/limits", limits.show, ["GET"]),
    ("/limits/reset", limits.reset, ["GET", "POST"]),
]


class _PolicyIfInstalled(PolicyMarker):
    """Unlike `policy()`, this does not raise in an app that Surefoot is not installed on."""

    async def __call__(self, connection: HTTPConnection) -> None:
        pass


def create_app(api: Api, guard: Guard) -> FastAPI:
    async def admit(request: Request, operator: Annotated[Any, Depends(guard)]) -> None:
        # A guard should raise to refuse. Treat a returned refusal as one too, or that guard would
        # let everybody in. None admits, because it is what a guard that only raises returns.
        is_falsy = operator is not None and not operator
        if is_falsy or isinstance(operator, Response | BaseException):
            raise HTTPException(403, "You may not use the console.")
        request.state.console_operator = operator

    # Browsers send no idempotency key. Declare that, or `surefoot check` reports each POST.
    gates: list[Guard] = [_PolicyIfInstalled(Policy(key="ignored")), refuse_other_sites, admit]
    app = FastAPI(openapi_url=None, dependencies=[Depends(gate) for gate in gates])
    app.state.api = api
    for path, endpoint, methods in [*_ROUTES, ("/{path:path}", _no_such_page, ["GET", "POST"])]:
        app.add_api_route(path, endpoint, methods=methods, include_in_schema=False)
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _show_error)
    return app


async def _no_such_page() -> Response:
    raise HTTPException(404, "The console has no such page.")


async def _show_error(request: Request, error: Exception) -> Response:
    error = explain(error) or error
    headers = getattr(error, "headers", None)
    if isinstance(error, ApiError):
        status, message = (error.entry and error.entry.status) or 403, error.message or error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        # The pages validate their own parameters, so this error is about the guard's.
        status, message = 403, "The request lacks what the console's guard asks for."
    else:
        status, message = 500, "Something went wrong. The log has the details."
    return page(request, "error", status, headers, message=message)
