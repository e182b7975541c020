"""`surefoot console`: serve the web console on this machine."""

import os
import secrets
import socket
from contextlib import suppress

import click

from surefoot.app import console_of
from surefoot.cli.shared import open_runtime, pass_service
from surefoot.console.access import token_guard
from surefoot.core.errors import import_extra
from surefoot.service import Service

HOST = "127.0.0.1"


@click.command("console", epilog="Example: surefoot console --app main:app")
@click.option("--port", type=click.IntRange(1, 65535), default=8001, show_default=True)
@pass_service
def command(service: Service, port: int) -> None:
    """Serve the console on 127.0.0.1, and print a URL with a new access token.

    The console runs no operations itself. If you resume one, the service's workers run it.
    """
    token = secrets.token_urlsafe(32)
    app, uvicorn = console_of(service, token_guard(token)), import_extra("uvicorn", "console")
    open_runtime(service)
    # That only checked the database. The server's event loop opens its own connections.
    service.close()
    with listen(port) as listener:
        click.echo(f"The console is at http://{HOST}:{port}/?token={token}")
        click.echo("Press Ctrl+C to stop.")
        # The access log is off, because it would repeat the token and the keys that are looked up.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, server_header=False, proxy_headers=False
        )
        # uvicorn raises Ctrl+C again once it has shut down.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def listen(port: int) -> socket.socket:
    """Open the server's socket, or fail with a short message if the port cannot be used."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise click.ClickException(f"Port {port}: {reason}; choose another with --port.") from None
