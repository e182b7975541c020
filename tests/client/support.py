"""The shop's server, its rows, and a proxy that loses its responses."""

import ssl
import uuid
from contextlib import contextmanager

from tests.faults.relay import Link, Relay
from tests.faults.support import execute
from tests.support.server import Server

ANA = {"Authorization": "Bearer ana"}
# Loading the system's certificates would cost more than each test.
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def serve(url):
    execute(url, "CREATE TABLE orders (item text NOT NULL)")
    env = {"APP_DATABASE_URL": url, "APP_RATE_LIMIT": "100000/minute"}
    return Server("tests.client.shop:app", env=env)


def new_item():
    return uuid.uuid4().hex


def orders(server, prefix=""):
    rows = execute(server.env["APP_DATABASE_URL"], "SELECT item FROM orders")
    return sorted(item for (item,) in rows if item.startswith(prefix))


class Lossy(Link):
    """Loses every success but a replay. With `relay.passes_headers`, only its body is lost."""

    def from_server(self, data):
        if data.startswith(b"HTTP/1.1 20") and b"idempotent-replayed: true" not in data:
            self.relay.lost += 1
            if self.relay.passes_headers:
                super().from_server(data[: data.index(b"\r\n\r\n") + 4])
            self.relay.on_loss()
            self.cut()
        super().from_server(data)


@contextmanager
def lossy_proxy(server, *, passes_headers=False, on_loss=lambda: None):
    relay = Relay(server.url, Lossy)
    relay.lost, relay.passes_headers, relay.on_loss = 0, passes_headers, on_loss
    with relay:
        yield relay
