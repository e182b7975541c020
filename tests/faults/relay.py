"""A TCP relay between two loopback ports, which can lose or cut what passes through it."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.services import HOST


class Link:
    """One connection through a relay. A subclass decides what reaches the other end."""

    def __init__(self, relay, client):
        self.relay, self.client = relay, client
        self.server = socket.create_connection((HOST, relay.target))
        # Nothing passes any more, not even a close: neither end learns that the other is gone.
        self.is_silent = False

    def from_client(self, data):
        self.server.sendall(data)

    def from_server(self, data):
        self.client.sendall(data)

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def serve(self):
        back = _in_thread(self._pump, self.server, self.from_server)
        self._pump(self.client, self.from_client)
        back.join()

    def _pump(self, source, deliver):
        with suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if not self.is_silent:
                    deliver(data)
        if not self.is_silent:
            self.cut()


class Relay:
    """Stands in front of the server at `url`. Its own `url` differs only in the port."""

    def __init__(self, url, link: Callable[..., Link] = Link):
        parts = urlsplit(url)
        self.target, self._make_link = parts.port, link
        self.links = set()
        self.is_refusing = False
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.url = url.replace(f":{parts.port}", f":{self.port}")

    def __enter__(self):
        self._acceptor = _in_thread(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self):
        for link in list(self.links):
            link.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_thread(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, suppress(OSError):
            if not self.is_refusing:
                self.links.add(link := self._make_link(self, client))
                with link.server:
                    link.serve()
                self.links.remove(link)


def is_commit(data):
    """Whether these bytes are a PostgreSQL client's COMMIT, or the server's confirmation."""
    return b"COMMIT\0" in data or b"COMMIT;" in data


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
