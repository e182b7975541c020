"""A payment provider: `python -m tests.torture.provider PORT`.

It acts once for each idempotency key, and never looks at the order. So an order that comes under
two keys is charged twice.
"""

import json
import sys
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_HOST = "127.0.0.1"


class Entry(NamedTuple):
    """A line of the provider's ledger."""

    action: str
    reference: str


def call(port: int, action: str, key: str, reference: str) -> int:
    with closing(HTTPConnection(_HOST, port, timeout=30)) as connection:
        connection.request("POST", f"/{action}/{reference}", headers={"Idempotency-Key": key})
        return connection.getresponse().status


def read_ledger(port: int) -> list[Entry]:
    with closing(HTTPConnection(_HOST, port, timeout=30)) as connection:
        connection.request("GET", "/")
        return [Entry(*entry) for entry in json.load(connection.getresponse())]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        entry = Entry(*self.path[1:].split("/"))
        self.server.ledger.setdefault(self.headers["Idempotency-Key"], entry)
        self._answer(200)

    def do_GET(self) -> None:
        self._answer(200, json.dumps(list(self.server.ledger.values())).encode())

    def _answer(self, status: int, body: bytes = b"") -> None:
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
