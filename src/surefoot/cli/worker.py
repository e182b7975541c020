"""`surefoot worker`: run operations in a process that serves no requests."""

import asyncio
import logging
import signal
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import click

from surefoot.app import Surefoot
from surefoot.cli.loading import load, load_installed, load_service
from surefoot.service import Service


@click.command("worker", epilog="Example: surefoot worker main:app")
@click.argument("target", metavar="MODULE:APP")
def command(target: str) -> None:
    """Run an app's operations. On SIGTERM, unfinished ones are left for other workers.

    The app's lifespan runs first. To skip it, name the app's Surefoot instead of the app.
    """
    service = load_service(target)
    app = None if isinstance(load(target), Surefoot) else load_installed(target).app
    # This has no effect if the app has configured logging itself.
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    asyncio.run(_work(service, app.router.lifespan_context(app) if app else nullcontext()))


async def _work(service: Service, lifespan: AbstractAsyncContextManager[Any]) -> None:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    try:
        runtime = await service.runtime()
        async with lifespan:
            if not service.operations.known:
                raise click.ClickException(
                    "No operation is registered; name a module that imports them all."
                )
            service.operations.serve(runtime.operations)
            click.echo(f"Running operations: {', '.join(sorted(service.operations.known))}")
            await stopping.wait()
            await service.stop_serving()
    finally:
        await service.aclose()
