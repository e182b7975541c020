"""The application: `uvicorn <package>.app:app`."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool

from . import batches, exports, health, invoices, listing, migrations, webhooks, worklogs
from .auth import jwt_secret
from .service import surefoot


@asynccontextmanager
async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
    # Collect garbage less often. Concurrent requests keep many new objects alive, which at the
    # default threshold triggers collections that free little.
    gc.set_threshold(20_000)
    # Fail at start-up if the secret is not set.
    jwt_secret()
    await run_in_threadpool(migrations.upgrade)
    yield


app = FastAPI(title="Worklogs", version="1", lifespan=lifespan)
surefoot.install(app)
app.include_router(worklogs.router)
app.include_router(listing.router)
app.include_router(batches.router)
app.include_router(exports.router)
app.include_router(invoices.router)
app.include_router(webhooks.router)
app.include_router(health.router)
