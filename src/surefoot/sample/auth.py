"""Callers send an HS256 JWT as a bearer token."""

import os
import time
from typing import Annotated, Any

import jwt
from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from surefoot import ApiError, Caller, ConfigurationError

bearer = HTTPBearer(bearerFormat="JWT")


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
        kind = "api_key" if claims.get("kind") == "api_key" else "user"
        return Caller(claims["sub"], claims.get("tenant"), kind, claims.get("org"))
    except (jwt.InvalidTokenError, ValueError):
        raise ApiError(
            "UNAUTHENTICATED",
            "The token is not valid, or has expired.",
            headers={"WWW-Authenticate": 'Bearer error="invalid_token"'},
        ) from None


CurrentCaller = Annotated[Caller, Depends(authenticate)]
