"""The manual's tables follow the code."""

import inspect
import re

from surefoot import policy
from surefoot.check.rules import RULE_NAMES
from tests.openapi.reference import FOLDER, PLACE, TABLES, rewritten

PAGES = "".join(path.read_text("utf-8") for path in FOLDER.glob("*.md"))


def test_the_reference_tables_match_their_registries():
    assert {name for _, name in PLACE.findall(PAGES)} == set(TABLES)
    assert rewritten(PAGES) == PAGES, "Rewrite them with: python -m tests.openapi.reference"


def test_a_row_that_drifted_is_put_right():
    page = rewritten(PAGES)
    for drifted in page.replace("| 429 |", "| 420 |"), re.sub(r"\| `APP_SECRET`.*\n", "", page):
        assert drifted != page
        assert rewritten(drifted) == page


def test_the_manual_lists_exactly_the_rules_of_check():
    rules = (FOLDER / "openapi.md").read_text("utf-8").partition("## Rules")[2]
    assert tuple(re.findall(r"^\| `([a-z-]+)` \|", rules.partition("\n#")[0], re.M)) == RULE_NAMES


def test_the_manual_lists_exactly_the_options_of_policy():
    section = (FOLDER / "options.md").read_text("utf-8").partition("## policy")[2]
    first_column = "".join(re.findall(r"^\|(.*?)\|", section.partition("\n#")[0], re.M))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(inspect.signature(policy).parameters)
