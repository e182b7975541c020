"""The shop under Surefoot, with every default on."""

import os
from typing import Annotated

from fastapi import Depends, FastAPI
from sqlalchemy.ext.asyncio import AsyncSession

from benchmarks.apps import database
from benchmarks.apps.shop import (
    CONCURRENCY,
    COST,
    POOL_SIZE,
    QUOTA,
    UNREACHABLE_LIMIT,
    CurrentUser,
    OrderOut,
    create_shop,
    current_user,
    orders_of,
)
from surefoot import Caller, Collection, Page, PageRequest, Surefoot, policy

_POLICIES = {
    "none": [],
    "cost": [policy(cost=lambda request: int(request.query_params.get("pages", COST)))],
    "quota": [policy(limits=f"{QUOTA}/month")],
    "concurrency": [policy(concurrency=CONCURRENCY)],
}


def create_surefoot() -> Surefoot:
    counters = {}
    if os.environ.get("BENCH_COUNTER_STORE") == "redis":
        counters = {"rate_limit_store": os.environ["BENCH_REDIS_URL"]}
    return Surefoot(
        database=os.environ["BENCH_DATABASE_URL"],
        database_pool_size=POOL_SIZE,
        identify=lambda user: Caller(str(user.id)),
        rate_limit=UNREACHABLE_LIMIT,
        envelope="BENCH_USUAL" not in os.environ,
        commit_on_success=os.environ.get("BENCH_COMMIT") == "surefoot",
        max_body_size="100MiB",
        **counters,
    )


def create_app() -> FastAPI:
    surefoot = create_surefoot()
    sessions = database if os.environ.get("BENCH_SESSIONS") == "own" else surefoot
    app = create_shop(
        sessions.session,
        sessions.sync_session,
        outside_effects=[policy(outside_effects=True)],
        strict_limit=[policy(limits=["1/hour"])],
        profile_policy=_POLICIES[os.environ.get("BENCH_POLICY", "none")],
    )
    orders = Collection(OrderOut, sort=["id"], default_sort="id")

    @app.get("/v1/orders")
    async def list_orders(
        user: CurrentUser,
        session: Annotated[AsyncSession, Depends(surefoot.session)],
        paging: Annotated[PageRequest[OrderOut], Depends(orders.by_page)],
    ) -> Page[OrderOut]:
        return await paging.fetch(session, orders_of(user))

    surefoot.install(app, authenticate=[current_user, app.state.account_of])
    return app
