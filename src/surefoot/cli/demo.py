"""`surefoot demo`: the sample service, ready to try."""

import asyncio
import os
import secrets
import shlex
import sys

import click
import uvicorn
from fastapi import FastAPI
from sqlalchemy import make_url

from surefoot.cli.console import HOST, listen
from surefoot.cli.loading import load, load_service
from surefoot.console.access import token_guard
from surefoot.sample.auth import issue_token

_APP = "surefoot.sample.app:app"
_SUREFOOT = "surefoot.sample.service:surefoot"
_TOKEN_VARIABLE = "WORKLOGS_CONSOLE_TOKEN"
_WELCOME = """\
Worklogs is starting at {url}, on {database}. Its API is at {url}/docs.

In another terminal, set this token:

  TOKEN={token}

Create a worklog. Send it twice: the second answer is a replay, and there is still one worklog.

  curl -i {url}/v1/worklogs -H "Authorization: Bearer $TOKEN" \\
    -H 'Idempotency-Key: first-try' -H 'Content-Type: application/json' -d '{{"title": "Try it"}}'

List your worklogs, then ask without a token:

  curl {url}/v1/worklogs -H "Authorization: Bearer $TOKEN"
  curl -i {url}/v1/worklogs

Pay an invoice whose provider never answers, so that it waits for an operator:

  curl {url}/v1/invoices -H "Authorization: Bearer $TOKEN" \\
    -H 'Content-Type: application/json' -d '{{"cents": 900, "card": "lost"}}'

Then settle it in the console: {url}/ops/?token={token}
Or use the `operations` commands, from this directory: {operations}
{crash}
Press Ctrl+C to stop.
"""
_CRASH = """
Pay an invoice, and kill this server after the card is charged but before the provider answers:

  curl {url}/v1/invoices -H "Authorization: Bearer $TOKEN" -H 'Idempotency-Key: first-bill' \\
    -H 'Content-Type: application/json' -d '{{"cents": 1200, "card": "slow"}}' &
  sleep 2; kill -9 {pid}

Start the demo again, and watch its log: the payment finishes by itself, with no second charge.
Set the new token and send the same curl again to get the paid invoice.
"""


@click.command("demo", epilog="Example: surefoot demo --port 9000 --workers 2")
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
@click.option(
    "--database",
    metavar="URL",
    envvar="APP_DATABASE_URL",
    default="sqlite:///worklogs.db",
    show_default=True,
    show_envvar=True,
    help="A PostgreSQL or SQLite database.",
)
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True)
def command(port: int, database: str, workers: int) -> None:
    """Serve the sample service, and print requests to try."""
    # Fail early if the port is taken.
    listen(port).close()
    # Workers are new processes, which read their settings from the environment.
    os.environ["APP_DATABASE_URL"] = database
    for name, default in [
        ("APP_JWT_ROTATION_OVERLAP", "24h"),
        # A short lease lets you watch a killed server's work being taken over.
        ("APP_IDEMPOTENCY_LEASE", "8s"),
        ("WORKLOGS_JWT_SECRET", secrets.token_urlsafe(32)),
    ]:
        os.environ[name] = os.environ.get(name) or default

    token, service = issue_token("demo"), load_service(_APP)
    os.environ[_TOKEN_VARIABLE] = token
    # Start the service once here, so that a wrong setting gives one error, not one per worker.
    asyncio.run(service.runtime())
    shown = service.database.backend.url.set(query={})
    url = f"http://{HOST}:{port}"
    # Suggest the crash only with one worker. With several, they would survive the `kill`.
    crash = _CRASH.format(url=url, pid=os.getpid()) if workers == 1 else ""
    # A password, which may also be in the query, must not reach the log.
    given = make_url(database)
    named = "YOUR_DATABASE_URL" if given.password or given.query else database
    operations = shlex.join([sys.argv[0], "operations", "list", "--database", named])
    click.echo(
        _WELCOME.format(url=url, database=shown, token=token, operations=operations, crash=crash)
    )
    uvicorn.run(
        f"{__name__}:with_console",
        factory=True,
        host=HOST,
        port=port,
        workers=workers,
        server_header=False,
        # uvicorn would trust X-Forwarded-For from loopback. Leave that to APP_TRUSTED_PROXIES.
        proxy_headers=False,
        # On a busy machine, uvicorn would otherwise kill a worker that is still importing.
        timeout_worker_healthcheck=60,
    )


def with_console() -> FastAPI:
    """Make each worker's app: the sample, with the console behind the token that was printed."""
    app: FastAPI = load(_APP)
    app.mount("/ops", load(_SUREFOOT).console(guard=token_guard(os.environ[_TOKEN_VARIABLE])))
    return app
