"""Small apps, and a judge of whether a response is as its document says."""

from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from pydantic import BaseModel

from surefoot import Caller, Surefoot

SAMPLE = "surefoot.sample.app:app"
TOKEN = {"Authorization": "Bearer ana"}
# Every HTTP message has these, and no OpenAPI document lists them.
ORDINARY_HEADERS = {
    *("date", "content-type", "content-length", "transfer-encoding", "connection", "vary"),
}

bearer = HTTPBearer()


async def authenticate(token: Annotated[object, Depends(bearer)]):
    return Caller(token.credentials)


SIGNED_IN = Depends(authenticate)


class Order(BaseModel):
    name: str


def make_app(database=None, **options):
    app, surefoot = FastAPI(), Surefoot(database, authenticate=authenticate, **options)
    surefoot.install(app)
    return app, surefoot


def valid_document(app):
    validate(document := app.openapi())
    return document


def follow(document, node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return document["components"][section][name] | {k: v for k, v in node.items() if k != "$ref"}


def parameters(document, operation):
    return [follow(document, each) for each in operation.get("parameters", ())]


def parameter(document, operation, name):
    return next((each for each in parameters(document, operation) if each["name"] == name), None)


def error_code(response):
    body = response.json()
    return body["error"]["code"] if "error" in body else body["code"]


def assert_documented(app, template, response, status):
    """Its status, media type, body, headers and error code are all listed, without `default`."""
    assert response.status_code == status, response.text
    document = valid_document(app)
    operation = document["paths"][template][response.request.method.lower()]
    described = follow(document, operation["responses"][str(status)])

    headers = {name.lower() for name in described.get("headers", ())}
    assert set(response.headers) - ORDINARY_HEADERS <= headers
    if not response.content:
        assert "content" not in described
        return
    media_type = response.headers["content-type"].partition(";")[0]
    schema = described["content"][media_type].get("schema")
    if media_type.endswith("json"):
        validator = Draft202012Validator({**schema, "components": document["components"]})
        validator.validate(response.json())
    if status >= 400:
        assert error_code(response) in operation["x-error-codes"][str(status)]
        assert error_code(response) in described["description"]
