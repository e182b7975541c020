"""The tutorial, followed as it is written: its files, its commands, and its `kill -9`."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from tests.cli.conftest import SUREFOOT, run
from tests.support.server import PROJECT_ROOT
from tests.support.services import free_port

PAGE = (PROJECT_ROOT / "docs" / "tutorial.md").read_text()
# The reader waits by the clock. A test, whose machine may be busy, waits for the event.
WAITS = {
    "sleep 2": "until [ $(grep -c 'Provider: charged' server.log) = 2 ]; do sleep 0.1; done",
    "sleep 10": "until grep -q 'not charged again' server.log; do sleep 0.1; done",
}


def as_commands(language, block):
    if language == "sh":
        return block
    name, _, text = block.removeprefix("# ").partition("\n")
    if language == "py":
        return f"cat >> {name} <<'END'\n{text}END\n"
    before, after = (
        "".join(f"{line[1:]}\n" for line in text.splitlines() if not line.startswith(other))
        for other in "+-"
    )
    edit = f"p = Path({name!r}); p.write_text(p.read_text().replace({before!r}, {after!r}))"
    return f"python <<'END'\nfrom pathlib import Path\n{edit}\nEND\n"


def follow(script, project):
    port = free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("APP_")}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "UVICORN_PORT": str(port)}
    for written, run_as in {":8000": f":{port}", **WAITS}.items():
        assert written in script
        script = script.replace(written, run_as)
    output = project.parent / "output"
    with output.open("w") as file:
        shell = subprocess.Popen(
            ["sh", "-ec", script], cwd=project, env=env, stdout=file, start_new_session=True
        )
    try:
        assert shell.wait(150) == 0, output.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return output.read_text()


def test_the_checkout_survives_being_killed_with_one_charge(tmp_path):
    # The first block installs packages, which this environment has already.
    (_, installing), *blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert "surefoot new ../shop" in installing
    run(SUREFOOT, "new", "shop", cwd=tmp_path)
    project = tmp_path / "shop"

    output = follow("".join(as_commands(*block) for block in blocks), project)

    responses = map(json.loads, re.findall(r"\{.*", output))
    worklog, replay, first, again, taken, declined, *_, survivor = responses
    assert replay == worklog and output.count("idempotent-replayed: true") == 1
    assert again == first
    assert (taken["error"]["code"], declined["error"]["code"]) == ("CONFLICT", "CARD_DECLINED")
    assert "is not charged again" in output and " passed" in output
    tickets = {answer["data"]["seat"]: answer["data"]["charge"] for answer in (first, survivor)}
    with closing(sqlite3.connect(project / "shop.db")) as database:
        assert dict(database.execute("SELECT seat, charge FROM orders")) == tickets
        charges = dict(database.execute("SELECT id, refund FROM provider_charges"))
    assert charges == {tickets["A1"]: None, tickets["B2"]: None}
