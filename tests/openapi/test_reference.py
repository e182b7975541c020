"""The manual's tables follow the code."""

import re

from surefoot.fastapi.check.rules import RULE_NAMES
from tests.openapi.reference import PAGE, rewritten


def test_the_reference_tables_match_their_registries():
    page = PAGE.read_text("utf-8")
    assert page == rewritten(page), "Rewrite them with: python -m tests.openapi.reference"


def test_a_row_that_drifted_is_put_right():
    page = rewritten(PAGE.read_text("utf-8"))
    for drifted in page.replace("| 429 |", "| 420 |"), re.sub(r"\| `APP_SECRET`.*\n", "", page):
        assert drifted != page
        assert rewritten(drifted) == page


def test_the_manual_lists_exactly_the_rules_of_check():
    rules = (PAGE.parent / "../howto/openapi.md").read_text("utf-8").partition("### Rules")[2]
    assert tuple(re.findall(r"^\| `([a-z-]+)` \|", rules.partition("\n#")[0], re.M)) == RULE_NAMES
