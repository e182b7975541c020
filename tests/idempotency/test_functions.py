"""`run_once` and `run_once_sync`: the same guarantees without FastAPI."""

import asyncio
import subprocess
import sys
import textwrap
from decimal import Decimal
from functools import partial
from typing import Any

import pytest
from pydantic import BaseModel, Field, SecretStr, model_validator

from surefoot import ApiError, Caller, ConfigurationError
from tests.idempotency.conftest import anywhere, without_pooler
from tests.idempotency.shop import create

pytestmark = pytest.mark.anyio

TERMS = {"principal": "ana", "use_case": "pay", "key": "k", "payload": {"a": 1, "b": 2}}


class Receipt(BaseModel):
    id: int
    amount: Decimal


def run(shop, work, **terms):
    async def on_the_loop(payload, session) -> Receipt:
        return await session.run_sync(work)

    def blocking(payload, session) -> Receipt:
        return work(session)

    if shop.is_async:
        return shop.surefoot.run_once(on_the_loop, **TERMS | terms)
    return asyncio.to_thread(shop.surefoot.run_once_sync, blocking, **TERMS | terms)


def pay(session):
    return Receipt(**create(session), amount=Decimal("1.10"))


def crash(_):
    raise KeyError


async def test_a_function_runs_once_and_every_caller_gets_its_typed_result(open_shop):
    shop = await open_shop(idempotency_wait="30s")
    receipts = await asyncio.gather(*(run(shop, pay) for _ in range(5)))
    receipts.append(await run(shop, pay, payload={"b": 2, "a": 1}, principal=Caller("ana")))
    assert receipts == [Receipt(id=receipts[0].id, amount=Decimal("1.10"))] * 6
    with pytest.raises(ApiError, match="IDEMPOTENT_REQUEST_MISMATCH"):
        await run(shop, pay, payload={})
    assert shop.titles() == ["a"]
    for other in {"principal": "ben"}, {"use_case": "refund"}, {"principal": Caller("ana", "t")}:
        await run(shop, pay, **other)
    assert len(shop.titles()) == 4


async def test_a_failure_frees_the_key_unless_it_follows_a_commit(shop):
    for work in crash, lambda session: crash(pay(session)):
        with pytest.raises(KeyError):
            await run(shop, work)
    with pytest.raises(ApiError, match="INTERNAL_ERROR"):
        await run(shop, pay)
    assert shop.titles() == ["a"]


@without_pooler
@pytest.mark.parametrize("terms", [{"outside_effects": True}, {"rerun_safe": False}], ids=str)
async def test_a_failure_is_stored_where_a_rerun_is_not_safe(shop, terms):
    with pytest.raises(KeyError):
        await run(shop, crash, **terms)
    with pytest.raises(ApiError, match="INTERNAL_ERROR"):
        await run(shop, pay, **terms)
    with pytest.raises(KeyError):
        await run(shop, crash, key="safe", outside_effects=True, rerun_safe=True)
    await run(shop, pay, key="safe", outside_effects=True, rerun_safe=True)
    assert shop.titles() == ["a"]


@anywhere
async def test_a_call_may_have_its_own_ttl(shop):
    await run(shop, pay, ttl="1h")
    shop.advance(3601)
    await run(shop, pay)
    assert len(shop.titles()) == 2


@anywhere
async def test_bad_terms_are_refused_before_anything_runs(shop):
    for terms, reason in [
        ({"principal": None}, "Pass a principal"),
        ({"principal": " "}, "Pass a principal"),
        ({"use_case": ""}, "Pass a use case"),
        ({"key": ""}, "IDEMPOTENCY_KEY_INVALID"),
        ({"ttl": "73h"}, "the most allowed is 72h"),
        ({"usecase": "x"}, "no argument named usecase"),
    ]:
        with pytest.raises((ApiError, ConfigurationError, TypeError), match=reason):
            await run(shop, pay, **terms)
    assert shop.titles() == []


@anywhere
async def test_a_partial_with_postponed_annotations_gets_a_derived_key(shop):
    async def charge(fee, payload: "OnlyForTypeChecking", derived_key) -> "Decimal":  # noqa: F821
        keys.append(derived_key)
        return fee

    keys = []
    for _ in range(2):
        assert await shop.surefoot.run_once(partial(charge, Decimal(2)), **TERMS) == Decimal(2)
    assert [len(key) for key in keys] == [36]


@without_pooler
def test_a_consumer_loads_no_web_framework_and_may_fork(url):
    script = """
        import asyncio, os, signal, sys, uuid, warnings
        from surefoot import Surefoot

        # From 3.12 on, Python warns of every fork in a process that has threads.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        surefoot = Surefoot(sys.argv[1])
        terms = dict(principal="p", use_case="u", payload=None)
        key = str(uuid.uuid4())

        def pid(key):
            return surefoot.run_once_sync(lambda _, session: os.getpid(), key=key, **terms)

        async def async_pid(payload, session):
            return os.getpid()

        parent = pid(key)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit((pid(key), pid(key + "child")) != (parent, os.getpid()))
        assert os.waitpid(child, 0)[1] == 0
        assert asyncio.run(surefoot.run_once(async_pid, key=key + "child", **terms)) == child
        assert pid(key + "again") == parent
        surefoot.close()
        assert not sys.modules.keys() & {"fastapi", "starlette"}
    """
    command = [sys.executable, "-c", textwrap.dedent(script), url]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


class Bill(BaseModel):
    amount_due: int = Field(0, serialization_alias="amountDue")
    due_on: str = Field("", alias="dueOn")


class Partner(BaseModel):
    order_id: int = Field(alias="orderId")

    @model_validator(mode="before")
    @classmethod
    def read_alias(cls, data):
        return {"orderId": data["orderId"]}


class Wrapper(BaseModel):
    id: int = Field(0, serialization_alias="ID")
    inner: Any = None


class Login(BaseModel):
    password: SecretStr


@anywhere
async def test_a_result_with_aliases_comes_back_whole(shop):
    bill = Bill(amount_due=500, dueOn="Monday")

    def typed(_) -> list[Bill]:
        return [bill]

    for _ in range(2):
        assert shop.surefoot.run_once_sync(typed, **TERMS) == [bill]
        untyped = shop.surefoot.run_once_sync(lambda _: bill, **TERMS | {"key": "untyped"})
        assert untyped == {"amountDue": 500, "dueOn": "Monday"}

    def validated(_) -> Partner:
        return Partner(orderId=7)

    def wrapped(_) -> Wrapper:
        return Wrapper(id=5, inner=bill)

    assert shop.surefoot.run_once_sync(validated, **TERMS | {"key": "validated"}).order_id == 7
    assert shop.surefoot.run_once_sync(wrapped, **TERMS | {"key": "wrapped"}).id == 5

    class Aliased(BaseModel):
        user_id: int = Field(alias="userId")

    class Plain(BaseModel):
        user_id: int

    def either(_) -> Aliased | Plain:
        return Plain(user_id=1)

    assert type(shop.surefoot.run_once_sync(either, **TERMS | {"key": "either"})) is Plain


@anywhere
async def test_a_result_that_holds_a_secret_is_refused_but_asterisks_are_not(shop):
    def issue(_) -> Login:
        return Login(password="sesame")

    with pytest.raises(TypeError, match="SecretStr"):
        shop.surefoot.run_once_sync(issue, **TERMS)
    assert shop.surefoot.run_once_sync(lambda _: "*" * 10, **TERMS | {"key": "other"}) == "*" * 10


@anywhere
async def test_payloads_that_differ_only_in_a_secret_are_not_the_same(shop):
    def change(password):
        terms = TERMS | {"payload": Login(password=password)}
        return shop.surefoot.run_once_sync(lambda _: password, **terms)

    assert [change("one"), change("one")] == ["one", "one"]
    with pytest.raises(ApiError, match="IDEMPOTENT_REQUEST_MISMATCH"):
        change("two")


@anywhere
async def test_a_secret_in_a_payload_counts_by_its_field_and_not_its_position(shop):
    def send(**secrets):
        payload = {name: SecretStr(value) for name, value in secrets.items()}
        return shop.surefoot.run_once_sync(lambda _: list(secrets), **TERMS | {"payload": payload})

    assert send(a="1", b="2") == send(b="2", a="1") == ["a", "b"]
    with pytest.raises(ApiError, match="IDEMPOTENT_REQUEST_MISMATCH"):
        send(b="1", a="2")
