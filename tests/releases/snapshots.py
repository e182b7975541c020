"""Saving a database into a folder, and bringing it back."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg

from tests.support.services import wait_until

HERE = Path(__file__).parent
_KEPT_HEADERS = ("content-type", "location", "idempotent-replayed")
# By what follows the name of the database's file. The one on the side holds the counters.
_SQLITE_FILES = {"": "database.sqlite", "-surefoot": "side.sqlite"}


def save(url: str, folder: Path, pg_dump: Path) -> None:
    if url.startswith("sqlite"):
        for suffix, name in _SQLITE_FILES.items():
            with closing(sqlite3.connect(url.removeprefix("sqlite:///") + suffix)) as connection:
                connection.execute("VACUUM INTO ?", [str(folder / name)])
        return
    # Without the unlogged rows, as after a crash.
    options = ["--inserts", "--no-owner", "--no-unlogged-table-data"]
    dump = subprocess.check_output([pg_dump, *options, url], text=True)
    # Commands of psql's own would not run on a plain connection.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("\\", "--"))]
    (folder / "database.sql").write_text("\n".join(lines) + "\n", "utf-8")


def restore(url: str, folder: Path) -> None:
    if url.startswith("sqlite"):
        for suffix, name in _SQLITE_FILES.items():
            if (folder / name).exists():
                shutil.copy(folder / name, url.removeprefix("sqlite:///") + suffix)
        return
    with psycopg.connect(url) as connection:
        connection.execute((folder / "database.sql").read_text("utf-8"))


def summary(response) -> dict:
    """What a client relies on. Request ids, new cursors and the library's wording may change."""
    body = response.text
    if response.headers["content-type"] == "application/json":
        document = response.json()
        error = document.get("error", {})
        body = document.get("data") or {name: error[name] for name in ("code", "details")}
    headers = {name: response.headers[name] for name in _KEPT_HEADERS if name in response.headers}
    return {"status": response.status_code, "headers": headers, "body": body}


def finished(client, status_url: str) -> dict:
    wait_until(lambda: "retry-after" not in client.get(status_url).headers, 60, "still running")
    return client.get(status_url).json()["data"]
