"""What the last release left in flight finishes on this code, with no step repeated."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from surefoot.testing import move_clock
from tests.operations.conftest import SUCCEEDED, UNKNOWN, ending, id_of, idle
from tests.operations.released import LOOPS, Released
from tests.releases.source import extract_release, why_release_cannot_run
from tests.support.server import PROJECT_ROOT

POINTS = ("reserve", "pay", "mail", "confirm", "refund", "release")
# How often each point is reached in all. Only a step that had no answer is called again.
EXPECTED = {
    "asleep": [1, 1, 1, 1, 0, 0],
    "in a step": [1, 2, 1, 1, 0, 0],
    "between tries": [1, 2, 1, 1, 0, 0],
    "in an undo": [1, 1, 1, 0, 2, 1],
    "unknown": [1, 1, 1, 1, 0, 0],
    "in a loop": [1, 1, 1, 1, 0, 0],
    "after a loop": [1, 1, 1, 1, 0, 0],
}


@pytest.mark.long
def test_operations_in_every_state_finish(database_url, open_shop, tmp_path):
    if reason := why_release_cannot_run():
        pytest.skip(reason)
    open_shop(database_url, serve=False)
    env = {"APP_DATABASE_URL": database_url, "PYTHONPATH": extract_release(tmp_path / "release")}
    command = [sys.executable, "-m", "tests.operations.released", str(tmp_path)]
    urls = json.loads(
        subprocess.check_output(command, env=os.environ | env, cwd=PROJECT_ROOT, timeout=120)
    )

    def make(directory, database, state, **options):
        return Released(directory, state, database, **options)

    for state, url in urls.items():
        shop = open_shop(database_url, make=partial(make, state=state))
        move_clock(shop.surefoot, "2h")
        if state == "unknown":
            assert ending(idle(shop, url)) == UNKNOWN
            shop.surefoot.operations.resume_sync(id_of(url), result=None)
        if state == "in a loop":
            # The next closure is refused, but nothing is undone, so corrected code can go on.
            assert (ending(idle(shop, url)), shop.times("tip bo")) == (UNKNOWN, 0)
            shop.is_corrected = True
            shop.surefoot.operations.resume_sync(id_of(url))
        is_undone = state == "in an undo"
        assert ending(idle(shop, url)) == (("FAILED", "DECLINED") if is_undone else SUCCEEDED)
        assert [shop.times(point) for point in POINTS] == EXPECTED[state], state
        assert [shop.times("tip al"), shop.times("tip bo")] == [state in LOOPS] * 2
        assert shop.books()[1:] == (1, is_undone)
    assert sorted(shop.books()[0]) == ["confirm"] * 6 + ["release"] + ["reserve"] * 7
