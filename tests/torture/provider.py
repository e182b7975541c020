"""A payment provider: `python -m tests.torture.provider PORT`.

It acts once for each idempotency key, and never looks at the order. So an order that comes under
two keys is charged twice.
"""

import json
import os
import sys
import time
from contextlib import closing, suppress
from enum import StrEnum
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# In seconds.
HANG = 2
_HOST = "127.0.0.1"


class Trouble(StrEnum):
    """What a caller asks the provider to do wrong."""

    NONE = "none"
    DECLINES = "declines"
    # These two follow the act, so only a key's first call meets them.
    HANGS = "hangs"
    FAILS = "fails"


class Entry(NamedTuple):
    """Something that was done to an order."""

    action: str
    reference: str


def call(action: str, key: str, reference: str, trouble: Trouble = Trouble.NONE) -> int:
    with closing(HTTPConnection(_HOST, int(os.environ["BANK_PROVIDER"]), timeout=30)) as connection:
        path = f"/{action}/{reference}/{trouble}"
        connection.request("POST", path, headers={"Idempotency-Key": key})
        return connection.getresponse().status


def read_ledger(port: int) -> list[Entry]:
    with closing(HTTPConnection(_HOST, port, timeout=30)) as connection:
        connection.request("GET", "/")
        return [Entry(*entry) for entry in json.load(connection.getresponse())]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        action, reference, trouble = self.path[1:].split("/")
        if trouble == Trouble.DECLINES:
            self._answer(402)
            return
        entry = Entry(action, reference)
        is_first = self.server.ledger.setdefault(self.headers["Idempotency-Key"], entry) is entry
        if is_first and trouble == Trouble.HANGS:
            time.sleep(HANG)
        self._answer(500 if is_first and trouble == Trouble.FAILS else 200)

    def do_GET(self) -> None:
        self._answer(200, json.dumps(list(self.server.ledger.values())).encode())

    def _answer(self, status: int, body: bytes = b"") -> None:
        # The caller may have been killed.
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, port: int) -> None:
        super().__init__((_HOST, port), _Handler)
        self.ledger: dict[str, Entry] = {}


if __name__ == "__main__":
    _Server(int(sys.argv[1])).serve_forever()
