"""A server that loads the app once and forks a fresh worker whenever the last one is killed."""

import os
import signal
import socket
import sys

import asyncpg  # noqa: F401 - imported once here rather than by each worker
import psycopg  # noqa: F401
import uvicorn

from tests.idempotency.served import make

listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while worker := os.fork():
    if os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) != -signal.SIGKILL:
        sys.exit(1)
    print("The worker was killed.", flush=True)
uvicorn.Server(uvicorn.Config(make())).run([listener])
