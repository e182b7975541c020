"""Values that a handler can ask for by annotating a parameter."""

import uuid
from typing import Annotated

from fastapi import Depends, Request

from surefoot.http.exchange import exchange_of


async def read_derived_key(request: Request) -> str:
    attempt = exchange_of(request.scope).attempt
    return attempt.request.key.derived() if attempt else str(uuid.uuid4())


async def read_api_version(request: Request) -> str | None:
    return request.headers.get("x-api-version")


# A key for an outside provider. Every retry gets the same; a request without a key, a new one.
DerivedKey = Annotated[str, Depends(read_derived_key)]

# The client's `X-Api-Version`. It is a hint: the path alone decides the route.
ApiVersion = Annotated[str | None, Depends(read_api_version)]
