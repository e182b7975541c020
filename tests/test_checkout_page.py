"""The webhook checkout of the manual, served and killed by the page's own shell lines."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from tests.support.server import PROJECT_ROOT
from tests.support.services import free_port
from tests.test_docs import examples

PAGE = PROJECT_ROOT / "docs" / "howto" / "events.md"


def test_the_checkout_is_paid_after_its_server_was_killed(tmp_path):
    (tmp_path / "main.py").write_text("\n\n".join(examples(PAGE)[:3]))
    section = PAGE.read_text().partition("## Kill it while it waits")[2].partition("\n## ")[0]
    port = free_port()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE))
    env = {name: value for name, value in os.environ.items() if not name.startswith("APP_")}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "UVICORN_PORT": str(port)}

    command = ["sh", "-ec", script.replace(":8000", f":{port}")]
    shell = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
    try:
        assert shell.wait(150) == 0, (tmp_path / "server.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    assert (tmp_path / "server.log").read_text().count("Application startup complete") == 2
    with closing(sqlite3.connect(tmp_path / "app.db")) as database:
        assert database.execute("SELECT item, charge FROM orders").fetchall() == [("tea", "ch_1")]
