"""The shop under Surefoot, with every default on."""

import os

from fastapi import FastAPI

from benchmarks.apps.shop import POOL_SIZE, UNREACHABLE_LIMIT, create_shop, current_user
from surefoot import Caller, Surefoot, policy


def create_surefoot() -> Surefoot:
    counters = {}
    if os.environ.get("BENCH_COUNTER_STORE") == "redis":
        counters = {"rate_limit_store": os.environ["BENCH_REDIS_URL"]}
    return Surefoot(
        database=os.environ["BENCH_DATABASE_URL"],
        database_pool_size=POOL_SIZE,
        authenticate=current_user,
        identify=lambda user: Caller(str(user.id)),
        rate_limit=UNREACHABLE_LIMIT,
        **counters,
    )


def create_app() -> FastAPI:
    surefoot = create_surefoot()
    app = create_shop(
        surefoot.session,
        surefoot.sync_session,
        outside_effects=[policy(outside_effects=True)],
        strict_limit=[policy(limits=["1/hour"])],
    )
    surefoot.install(app)
    return app
