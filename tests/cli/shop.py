"""A small app whose routes end in every way that an operator or the test kit can meet."""

import threading
from typing import Annotated

from fastapi import Depends, FastAPI, Header
from sqlalchemy import text

from surefoot import Accepted, Caller, DerivedKey, Surefoot, policy


def customer(x_user: Annotated[str, Header()], x_tenant: Annotated[str | None, Header()] = None):
    return Caller(x_user, x_tenant)


def admin(x_user: Annotated[str, Header()]):
    return Caller(x_user)


class Shop:
    def __init__(self, database_url, app_options=None, **settings):
        self.surefoot = surefoot = Surefoot(
            database_url, authenticate=[customer, admin], **settings
        )
        self.app = app = FastAPI(**app_options or {})
        surefoot.install(app)
        self.charges, self.fails = [], False
        self.entered, self.may_finish = threading.Event(), threading.Event()
        self.may_finish.set()
        as_customer = Depends(customer)

        def order(session=Depends(surefoot.sync_session)):
            session.execute(text("INSERT INTO orders VALUES (1)"))
            session.commit()
            assert not self.fails
            return {"ordered": True}

        def charge(derived_key: DerivedKey):
            self.charges.append(derived_key)
            self.entered.set()
            assert self.may_finish.wait(60)
            if self.fails:
                raise self.fails if self.fails is not True else RuntimeError("It hung up.")
            return {"charged": True}

        @surefoot.operation("stocktake")
        def stocktake() -> None:
            if self.fails:
                raise RuntimeError("The shelf fell over.")

        async def start_stocktake(session=Depends(surefoot.session)) -> Accepted:
            return await stocktake.start(session)

        app.post("/v1/stocktakes", status_code=202, dependencies=[as_customer])(start_stocktake)
        for path, handler, dependencies in [
            ("/v1/orders", order, [as_customer]),
            ("/v1/unkeyed", order, [as_customer, policy(key="ignored")]),
            ("/v1/limited", order, [as_customer, policy(limits="1/day")]),
            ("/v1/charges", charge, [as_customer]),
            ("/v1/reports", lambda: "x" * 10_000, [as_customer]),
            ("/v1/refunds", charge, [Depends(admin)]),
        ]:
            app.post(path, status_code=201, dependencies=dependencies)(handler)

    def create_tables(self):
        with self.surefoot.engine.begin() as connection:
            connection.execute(text("CREATE TABLE orders (n integer)"))

    def orders(self):
        with self.surefoot.engine.connect() as connection:
            return connection.scalar(text("SELECT count(*) FROM orders"))

    def post(self, path, key, user="ana", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.client.post(path, headers={"X-User": user, "Idempotency-Key": key, **headers})
