"""The routes on which a caller follows an operation."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute

from surefoot.operations.reader import OperationReader
from surefoot.operations.states import PATH, RETRY_AFTER, OperationReport
from surefoot.rest.pagination.ids import Ulid
from surefoot.web.any_authenticator import AnyAuthenticatorRoute
from surefoot.web.exchange import exchange_of
from surefoot.web.installed_app import InstalledApp
from surefoot.web.policy import policy

_POLL_AGAIN = {
    "Retry-After": {
        "description": "Seconds until the next poll. Absent once the operation has ended.",
        "schema": {"type": "integer", "minimum": 1},
    }
}
_REPORTS: dict[str, Any] = {
    "response_model_exclude_unset": True,
    "responses": {200: {"headers": _POLL_AGAIN}},
}
_DOWNLOADS: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {
            "description": "The file.",
            "content": {"*/*": {}},
            "headers": {
                name: {"schema": {"type": "string"}}
                for name in ("Content-Disposition", "X-Content-Type-Options")
            },
        }
    },
}


def _reader(request: Request, id: str) -> OperationReader:
    operations = exchange_of(request.scope).operations
    return OperationReader(operations.store, operations.starter_for(None), id)


async def get_operation(id: Ulid, request: Request, response: Response) -> OperationReport:
    """Poll until `status` is SUCCEEDED, FAILED or CANCELLED. The outcome is kept for 7 days."""
    report = await _reader(request, id).report()
    if not report.status.is_final:
        response.headers["Retry-After"] = RETRY_AFTER
    return report


async def cancel_operation(id: Ulid, request: Request, response: Response) -> OperationReport:
    """Ask it to stop. One that has ended stays as it is, so this is safe to repeat."""
    await _reader(request, id).cancel()
    return await get_operation(id, request, response)


async def download_operation_file(id: Ulid, name: str, request: Request) -> Response:
    """A file that the operation's result links to."""
    media_type, size, content = await _reader(request, id).download(name)
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        # With a length, a download that breaks off cannot pass for a whole one.
        "Content-Length": str(size),
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(content if request.method == "GET" else (), 200, headers, media_type)


def install_operations(installed: InstalledApp) -> None:
    catalog = installed.options.service.operations
    if catalog.known:
        _add_routes(installed)
    else:
        catalog.when_needed.append(lambda: _add_routes(installed))


def _add_routes(installed: InstalledApp) -> None:
    router = installed.app.router
    # Each route is added once for each authenticator, and the first copy tries the others.
    authenticators = installed.options.authentication.dependencies
    logins = [[Depends(each)] for each in authenticators] or [[]]
    endpoints: Sequence[tuple[str, str, Callable[..., Any], dict[str, Any]]] = (
        ("GET", "/{id}", get_operation, _REPORTS),
        ("POST", "/{id}:cancel", cancel_operation, _REPORTS),
        ("GET", "/{id}/files/{name}", download_operation_file, _DOWNLOADS),
    )
    app_routes = len(router.routes)
    for method, path, endpoint, options in endpoints:
        for login in logins:
            router.add_api_route(
                PATH + path,
                endpoint,
                methods=[method],
                dependencies=[*login, *([policy(key="ignored")] if method == "POST" else [])],
                tags=["operations"],
                include_in_schema=login is logins[0],
                route_class_override=AnyAuthenticatorRoute if len(logins) > 1 else APIRoute,
                **options,
            )
        first, *others = router.routes[-len(logins) :]
        if isinstance(first, AnyAuthenticatorRoute):
            first.others = others
    # Move the new routes ahead of the app's own, because one of those may match every path.
    router.routes[:] = router.routes[app_routes:] + router.routes[:app_routes]
