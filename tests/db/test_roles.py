"""Roles with few privileges: what the manual grants them is enough."""

import re

import pytest
from click.testing import CliRunner

from surefoot import ConfigurationError, policy
from surefoot.cli import main
from tests.db.conftest import execute
from tests.idempotency.shop import create, replayed
from tests.support.server import PROJECT_ROOT

pytestmark = pytest.mark.anyio

NO_EXECUTE = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC"


def from_the_manual(role):
    page = (PROJECT_ROOT / "docs" / "howto" / "deployment.md").read_text()
    section = page.partition("\n## Migrations\n")[2].partition("\n## ")[0]
    return re.findall(r"```sql\n(.*?)```", section.replace("shop", role.name), re.DOTALL)


def migrate(url, *options):
    result = CliRunner().invoke(main, ["migrate", "--database", url, *options])
    assert result.exit_code == 0, result.output
    return result.stdout


async def assert_serves(shop):
    shop.route()
    shop.route(create, policy(outside_effects=True), path="/charges")
    for path in "/orders", "/charges":
        assert (await shop.post(path=path)).status_code == 201
        retry = await shop.post(path=path)
        assert replayed(retry) and "x-ratelimit-remaining" in retry.headers
    await shop.surefoot.check_ready()
    assert len(shop.titles()) == 2


@pytest.mark.parametrize("by_script", [False, True])
async def test_a_role_that_owns_only_the_schema_migrates(open_shop, postgres_url, role, by_script):
    execute(postgres_url, from_the_manual(role)[0])
    execute(role.url, NO_EXECUTE)
    if by_script:
        execute(role.url, migrate(role.url, "--sql"))
    await assert_serves(open_shop(role.url, rate_limit_enabled=True, auto_migrate=not by_script))


async def test_a_role_that_owns_nothing_is_told_the_ways_out(open_shop, role):
    with pytest.raises(ConfigurationError, match=r"schema named surefoot.*surefoot migrate"):
        await open_shop(role.url).surefoot.check_ready()


async def test_the_manuals_grants_are_enough_and_cover_later_tables(open_shop, postgres_url, role):
    execute(postgres_url, NO_EXECUTE)
    migrate(postgres_url)
    execute(postgres_url, from_the_manual(role)[1], "CREATE TABLE surefoot.later ()")
    await assert_serves(open_shop(role.url, rate_limit_enabled=True, auto_migrate=False))


@pytest.mark.parametrize(
    "privilege",
    [
        "USAGE ON SCHEMA surefoot",
        "ALL ON surefoot.aliases",
        "ALL ON FUNCTION surefoot.record_key",
    ],
)
async def test_a_missing_grant_stops_start_up_with_its_fix(
    open_shop, postgres_url, role, privilege
):
    execute(postgres_url, NO_EXECUTE)
    migrate(postgres_url)
    execute(postgres_url, from_the_manual(role)[1], f"REVOKE {privilege} FROM {role.name}")
    shop = open_shop(role.url, rate_limit_enabled=True)
    with pytest.raises(ConfigurationError) as refusal:
        await shop.surefoot.check_ready()
    (grant,) = re.findall("GRANT .*?;", str(refusal.value))
    execute(postgres_url, grant)
    await assert_serves(shop)
