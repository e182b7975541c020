"""An app that mounts the console, and can get into every state that the console shows."""

import asyncio
from html.parser import HTMLParser

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.testclient import TestClient
from pydantic import BaseModel

from surefoot import ApiError, Caller, OperationContext, Retry, Surefoot, policy
from surefoot.testing import run_until_idle
from tests.support.services import wait_until


class Receipt(BaseModel):
    charge: str
    cents: int


def customer(x_user: str = Header()):
    return Caller(x_user)


def require_admin(request: Request):
    if request.cookies.get("role") != "admin":
        raise HTTPException(401, "Admins only.", {"WWW-Authenticate": "Cookie"})
    return Caller("olga")


class Office:
    def __init__(self, database_url, guard=require_admin, **settings):
        self.surefoot = surefoot = Surefoot(database_url, authenticate=customer, **settings)
        self.app = app = FastAPI()
        surefoot.install(app)
        app.mount("/ops", surefoot.console(guard=guard))
        self.client = TestClient(
            app, cookies={"role": "admin"}, raise_server_exceptions=False, client=("203.0.113.7", 1)
        )
        # What the provider raises, the derived keys that it has been sent, and the undone steps.
        self.failure, self.charges, self.undone = None, [], []

        async def reserve(note: str) -> str:
            return note

        async def release(note: str) -> None:
            self.undone.append(note)

        async def charge(derived_key: str) -> Receipt:
            self.charges.append(derived_key)
            if self.failure:
                raise self.failure
            return Receipt(charge="ch_1", cents=5)

        @surefoot.operation("pay")
        async def pay(note: str, context: OperationContext) -> dict:
            await context.step(reserve, note, undo=release)
            receipt = await context.step(charge, retry=Retry(attempts=1))
            return {"note": note, "charge": receipt.charge}

        @surefoot.operation("ship")
        async def ship(note: str, context: OperationContext) -> None:
            await context.step(reserve, note, undo=release)
            await context.call(pay, note)
            await context.wait_for("packed", str, timeout="1h")
            await context.sleep("2h")

        @surefoot.operation("reports.yearly", schedule="0 3 1 7 *", timezone="Europe/Berlin")
        async def yearly() -> None:
            pass

        self._operations = {"pay": pay, "ship": ship}

        async def post_charge():
            self.charges.append("request")
            if self.failure:
                raise self.failure

        async def post_order():
            with surefoot.engine.begin() as connection:
                connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (n integer)")
                connection.exec_driver_sql("INSERT INTO orders VALUES (1)")
            raise RuntimeError("It broke after its commit.")

        for path, handler, policies in [
            ("/v1/charges", post_charge, []),
            ("/v1/orders", post_order, []),
            ("/v1/reports", post_charge, [policy(limits="1/day")]),
        ]:
            app.post(path, dependencies=[Depends(customer), *policies])(handler)
        app.post("/v1/login", dependencies=[policy(limits="1/day")])(post_charge)

    def start(self, name="pay", note="tea", caller="ana", failure=None, **options):
        """Start an operation, run it as far as it goes, and return its id."""
        self.failure = failure
        with self.surefoot.open_sync_session() as session:
            start = self._operations[name].start_sync
            accepted = start(session, note, caller=Caller(caller), **options)
            session.commit()
        self.settle()
        self.failure = None
        return accepted.operation_id

    def start_unknown(self, **options):
        return self.start(failure=TimeoutError("No answer."), **options)

    def start_failed(self, **options):
        return self.start(failure=ApiError("FORBIDDEN", "The card is blocked."), **options)

    def settle(self):
        run_until_idle(self.surefoot)

    def operation(self, id):
        self.settle()
        return self.surefoot.operations.get_sync(id)

    def send(self, path="/v1/charges", key="k", user="ana", failure=None):
        self.failure = failure
        response = self.client.post(path, headers={"X-User": user, "Idempotency-Key": key})
        self.failure = None
        return response

    def leave_key_unknown(self, key="k"):
        count = len(self.surefoot.keys.list_sync(unknown=True))
        self.send(key=key, failure=asyncio.CancelledError())
        listed = self.surefoot.keys.list_sync
        wait_until(lambda: len(listed(unknown=True)) > count, 30, "The worker has not let go")

    def open(self, path, code=200, /, **query):
        url = path if path.startswith("/ops") else f"/ops{path}"
        headers = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
        return Page(self.client.get(url, params=query or None, headers=headers), code)

    def confirm(self, page, status=200, **fields):
        """Submit a page's form, as its browser would."""
        return self.post(str(page.url), status, **page.hidden | fields)

    def post(self, url, code=200, /, **fields):
        headers = {"Origin": "http://testserver", "Sec-Fetch-Site": "same-origin"}
        return Page(self.client.post(url, data=fields, headers=headers), code)


class Page(HTMLParser):
    """A response as a reader meets it: its text, its links and its form."""

    def __init__(self, response, status=200):
        super().__init__()
        self.url, self.headers = response.url, response.headers
        self.tags, self.hidden, self.links, self._words, self._href = [], {}, [], [], None
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())
        assert response.status_code == status, self.text
        assert response.headers["Content-Type"].startswith("text/html")

    def link(self, label):
        return next(href for href, text in self.links if label in text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        named = dict(attributes)
        self._href = named.get("href") if tag == "a" else self._href
        if named.get("type") == "hidden":
            self.hidden[named["name"]] = named["value"]

    def handle_endtag(self, tag):
        self._href = None if tag == "a" else self._href

    def handle_data(self, data):
        if self.tags[-1:] != ["style"]:
            self._words.append(data)
        if self._href:
            self.links.append((self._href, data))
