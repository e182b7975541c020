"""An app whose keys 0.1.0 scopes and fingerprints differently. It runs on both versions."""

import os
import secrets
from typing import Annotated

from fastapi import Depends, FastAPI, Header

import surefoot
from surefoot import Caller, Surefoot


async def member(authorization: Annotated[str, Header()], x_account: Annotated[str, Header()]):
    return Caller(authorization)


async def create() -> dict[str, str]:
    return {"run": secrets.token_hex(8), "code": surefoot.__file__}


app = FastAPI(dependencies=[Depends(member)])
app.post(os.environ["TEAMS_ROUTE"], status_code=201)(create)
app.post("/v1/invoices", status_code=201)(create)
Surefoot(authenticate=member).install(app)
