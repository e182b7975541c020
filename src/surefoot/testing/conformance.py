"""`assert_responses_documented`, which checks responses against the OpenAPI document."""

import gzip
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from surefoot.core.errors import ConfigurationError, import_extra
from surefoot.rest import media
from surefoot.rest.asgi import Message, Receive, Scope, Send
from surefoot.web.request import REQUEST_KEY

if TYPE_CHECKING:
    from fastapi import FastAPI

    from surefoot.check.routes import Route


@contextmanager
def assert_responses_documented(app: "FastAPI") -> Iterator[None]:
    """Check the responses sent inside a `with` block against the app's OpenAPI document.

    It sees every response of the app in this process, whichever client asked. Routes that are
    left out of the document are not checked. It needs the `testing` extra.

    Args:
        app: An app on which Surefoot is installed.

    Raises:
        AssertionError: At the end of the block, if a response had a status, a media type or a
            body that the document does not describe.
    """
    # Imported late, so that the tests of a queue consumer never load FastAPI.
    from surefoot.check.routes import find_routes
    from surefoot.web.installed_app import installed_on

    import_extra("jsonschema", "testing")
    if (installed := installed_on(app)) is None:
        raise ConfigurationError("Surefoot is not installed on this app; call install(app) first.")
    app_class = type(app)
    faults: list[str] = []
    routes: dict[tuple[object, str], Route | None] = {}

    def route_of(scope: Scope) -> "Route | None":
        asked = scope[REQUEST_KEY].route, scope["method"]
        if asked not in routes:
            found = {(route.info, route.method): route for route in find_routes(installed)}
            routes.update({asked: None} | found)
        return routes[asked]

    async def call(_app: "FastAPI", scope: Scope, receive: Receive, send: Send) -> None:
        response = _Response()

        async def check_and_send(message: Message) -> None:
            if response.add(message) and (route := route_of(scope)) and route.operation:
                faults.extend(
                    f"{route} {response.status}: {each}" for each in response.faults(route)
                )
            await send(message)

        await app_class.__call__(app, scope, receive, check_and_send)

    # Swap the app's class, because Python looks `__call__` up on the class. Unlike wrapping the
    # app, this also covers clients that already exist.
    app.__class__ = type(app_class.__name__, (app_class,), {"__call__": call})
    try:
        yield
    finally:
        app.__class__ = app_class
    if faults:
        heading = "Responses differ from the OpenAPI document:"
        raise AssertionError("\n  ".join([heading, *dict.fromkeys(faults)]))


class _Response:
    """A response, collected from its ASGI messages."""

    def __init__(self) -> None:
        self.status = 0
        self._media_type = self._encoding = ""
        self._body = bytearray()

    def add(self, message: Message) -> bool:
        """Take in a message, and return whether the response has just become ready to check.

        A JSON response is ready when its body is complete, and any other when its headers arrive.
        """
        if message["type"] == "http.response.start":
            headers = {name.lower(): value.decode("latin-1") for name, value in message["headers"]}
            self.status = message["status"]
            self._media_type = media.content_type(headers.get(b"content-type", ""))[0]
            self._encoding = headers.get(b"content-encoding", "")
            return not self._has_json
        if message["type"] == "http.response.body" and self._has_json:
            self._body += message.get("body", b"")
            return not message.get("more_body")
        return False

    @property
    def _has_json(self) -> bool:
        is_readable = self._encoding in ("", "gzip") and self.status not in (204, 205, 304)
        return is_readable and media.is_json(self._media_type)

    def faults(self, route: "Route") -> Iterator[str]:
        from surefoot.openapi.references import resolve

        listed = route.operation.get("responses", {})
        # `default` stands for errors that were not declared, never for a success.
        names = [str(self.status), f"{self.status // 100}XX", *["default"] * (self.status >= 400)]
        if (described := _first(listed, names)) is None:
            yield "the status is not declared"
            return
        content = resolve(route.document, described).get("content", {})
        if route.method == "HEAD" or self.status in (204, 205, 304):
            return
        content = {media.content_type(name)[0]: body for name, body in content.items()}
        family = self._media_type.partition("/")[0]
        if (body := _first(content, [self._media_type, f"{family}/*", "*/*"])) is None:
            if content or self._media_type:
                yield f"{self._media_type or 'a body of no type'} is not declared"
        elif self._has_json:
            yield from self._faults_of_json(body.get("schema", {}), route.document)

    def _faults_of_json(self, schema: dict[str, Any], document: dict[str, Any]) -> Iterator[str]:
        try:
            value = json.loads(gzip.decompress(self._body) if self._encoding else self._body)
        except ValueError:
            yield "the body is not JSON"
            return
        # JSON Schema allows extra fields. Forbid them, because an undeclared field may be a leak.
        models = {
            name: {"additionalProperties": False} | model if "properties" in model else model
            for name, model in document.get("components", {}).get("schemas", {}).items()
        }
        jsonschema = import_extra("jsonschema", "testing")
        validator = jsonschema.Draft202012Validator(schema | {"components": {"schemas": models}})
        if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
            yield f"at {error.json_path}, {error.message[:300]}"


def _first(described: dict[str, Any], names: list[str]) -> Any:
    return next((described[name] for name in names if name in described), None)
