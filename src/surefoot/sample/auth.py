"""Callers send an HS256 JWT as a bearer token."""

import os
import time
from typing import Annotated, Any, Literal

import jwt
from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from surefoot import ApiError, Caller, ConfigurationError

bearer = HTTPBearer(bearerFormat="JWT")


class Claims(BaseModel):
    """The claims that identify a caller.

    A claim of the wrong type is refused, because converting it could give two callers one identity.
    """

    sub: str
    tenant: str | None = None
    org: str | None = None
    kind: Literal["user", "api_key"] | None = None


def jwt_secret() -> str:
    if not (secret := os.environ.get("WORKLOGS_JWT_SECRET")):
        raise ConfigurationError("WORKLOGS_JWT_SECRET is not set; set it to a long random value.")
    return secret


def issue_token(subject: str, expires_in: int = 24 * 3600, **claims: Any) -> str:
    claims |= {"sub": subject, "exp": int(time.time()) + expires_in}
    return jwt.encode(claims, jwt_secret(), "HS256")


async def authenticate(token: Annotated[HTTPAuthorizationCredentials, Depends(bearer)]) -> Caller:
    try:
        claims = jwt.decode(
            token.credentials, jwt_secret(), ["HS256"], options={"require": ["sub", "exp"]}
        )
        named = Claims.model_validate(claims)
        return Caller(named.sub, named.tenant, named.kind or "user", named.org)
    except (jwt.InvalidTokenError, ValueError):
        raise ApiError(
            "UNAUTHENTICATED",
            "The token is not valid, or has expired.",
            headers={"WWW-Authenticate": 'Bearer error="invalid_token"'},
        ) from None


CurrentCaller = Annotated[Caller, Depends(authenticate)]
