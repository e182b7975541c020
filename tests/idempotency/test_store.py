"""Records that share a round trip."""

import asyncio

import pytest

from surefoot.idempotency.records import Change, Record, Scope, State
from tests.idempotency.conftest import on_postgresql
from tests.idempotency.shop import code
from tests.support.parts import runtime_of

pytestmark = pytest.mark.anyio


def claim(key, owner):
    return Change(Scope("", "ana", "pay", key), Record(b"hash", State.RUNNING, 9000, owner, 9000))


async def test_of_two_claims_of_one_key_in_a_batch_only_the_first_is_saved(shop):
    keys = (await runtime_of(shop.app)).keys
    claims = [claim(b"k", "second"), claim(b"other", "any"), claim(b"k", "first")]
    assert await asyncio.gather(*map(keys.save, reversed(claims))) == [True, True, False]
    assert sorted(row.owner for row in shop.records()) == ["any", "first"]


@on_postgresql
async def test_a_race_that_is_lost_again_and_again_is_given_up(shop):
    shop.leased_route()
    await runtime_of(shop.app)
    shop.query("""
        CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE USING ERRCODE = '40001'; END $$;
        CREATE TRIGGER lose BEFORE INSERT ON {own}idempotency_keys EXECUTE FUNCTION lose()
    """)
    try:
        assert (code(await shop.post()), shop.runs) == ((503, "DEPENDENCY_UNAVAILABLE"), 0)
    finally:
        shop.query("DROP FUNCTION lose CASCADE")
