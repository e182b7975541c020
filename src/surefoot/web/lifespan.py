"""Starting Surefoot before an app's own start-up, and stopping it around the app's shutdown."""

import sys

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.core.errors import ConfigurationError
from surefoot.db.faults import explain
from surefoot.web.installed import InstalledApp
from surefoot.web.selfcheck import check_fastapi


async def serve_lifespan(
    installed: InstalledApp, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    service = installed.options.service
    startup = [await receive()]

    async def receive_startup_first() -> Message:
        if startup:
            return startup.pop()
        shutdown = await receive()
        # Before the app's own shutdown closes what its operations use.
        await service.stop_serving()
        return shutdown

    async def send_when_done(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            # No sooner: the app's start-up may add routes, and another library's change them.
            await _start_all(installed)
        else:
            await service.aclose()
            # Starlette reports from within its `except`, with the whole traceback.
            if isinstance(error := sys.exception(), ConfigurationError):
                message = {**message, "message": str(error)}
        await send(message)

    try:
        await check_fastapi()
        # Ready before the app's own start-up, which may use it.
        await service.runtime()
    except Exception as error:
        await send_when_done({"type": "lifespan.startup.failed", "message": _one_line(error)})
        raise
    await app(scope, receive_startup_first, send_when_done)


async def _start_all(installed: InstalledApp) -> None:
    installed.refresh(again=True)
    await installed.runtime()
    for mounted in installed.mounted:
        if mounted.options is installed.options:
            await _start_all(mounted)


def _one_line(error: Exception) -> str:
    if isinstance(error, ConfigurationError):
        return str(error)
    cause = " ".join(str(getattr(error, "orig", error)).split()) or type(error).__name__
    return f"{'The database cannot be reached' if explain(error) else 'Start-up failed'}: {cause}"
