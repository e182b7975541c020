"""Seeing and resetting counts, from Python and from the command line."""

import asyncio
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from surefoot import Caller, policy
from surefoot.cli.limits import command
from tests.ratelimit.conftest import PUBLIC
from tests.ratelimit.shop import HOUR

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]


def used(usages):
    return {usage.name: usage.used for usage in usages}


async def test_a_callers_counts_are_shown_and_reset(shop):
    surefoot, ana = shop.surefoot, Caller("ana", tenant="acme")
    shop.add("/find", policy(limits="9/month", shared="search"))
    for path in ("/report", "/find", "/me", "/me"):
        await shop.get(path, "ana,tenant=acme")
    await shop.get("/me", "ana")
    await surefoot.hit(ana, "sms", "5/day", cost=2)

    assert used(await surefoot.usage(ana, name="sms")) == {"sms": 2}
    assert used(await surefoot.reset_usage(ana, name="sms")) == {"sms": 2}
    assert used(await surefoot.usage(ana)) == {"default": 3, "GET /report": 1, "search": 1}
    assert used(await surefoot.reset_usage(ana, name="default")) == {"default": 3}
    assert await shop.remaining("/me", "ana,tenant=acme") == 2
    assert await shop.statuses(1, "/report", "ana,tenant=acme") == [429]
    await surefoot.reset_usage(ana)
    assert await surefoot.usage(ana) == []
    assert used(await surefoot.usage("ana")) == {"default": 1}


async def test_usage_says_when_it_falls_and_forgets_past_windows(start, midnight):
    shop = await start()
    await shop.get("/me", "ana")
    (usage,) = await shop.surefoot.usage("ana")
    assert (usage.window, usage.reset) == ("3600s", datetime.fromtimestamp(midnight + HOUR, UTC))
    shop.wait(HOUR)
    assert await shop.surefoot.usage("ana") == []


async def test_the_command_unblocks_an_address_and_a_caller(start, store):
    shop = await start(**store)
    env = {
        "APP_DATABASE_URL": store["database"],
        "APP_RATE_LIMIT_STORE": store.get("rate_limit_store"),
    }

    def run(*arguments):
        return asyncio.to_thread(CliRunner().invoke, command, arguments, env=env)

    assert (await shop.statuses(4, "/me", "wrong"))[-1] == 429
    assert (await shop.statuses(4, "/other", "ana"))[-1] == 429
    address = ("--address", PUBLIC, "--route", "/me")
    shown = (await run("show", *address)).output
    assert "default (failed authentication): 3 used per 3600s, until 20" in shown
    assert (await run("reset", *address)).exit_code == 0
    assert (await run("reset", "--caller", "ana")).output == "default: reset from 3 per 3600s\n"
    shop.wait(1)
    assert await shop.remaining("/me", "ana") == 2

    for arguments, complaint in {
        ("--caller", "nobody"): "Nothing is counted",
        ("--address", PUBLIC): "both an address and a route",
        ("--address", "there", "--route", "/me"): "not an IP address",
    }.items():
        failed = await run("show", *arguments)
        assert failed.exit_code and complaint in failed.output


async def test_a_misspelled_selection_resets_nothing(shop):
    await shop.get("/me", "ana")
    with pytest.raises(TypeError, match="nmae"):
        await shop.surefoot.reset_usage("ana", nmae="sms")
    assert used(await shop.surefoot.usage("ana")) == {"default": 1}
