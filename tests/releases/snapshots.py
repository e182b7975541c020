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


def save(url: str, folder: Path, pg_dump: Path) -> None:
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.execute("VACUUM INTO ?", [str(folder / "database.sqlite")])
        return
    dump = subprocess.check_output([pg_dump, "--inserts", "--no-owner", url], text=True)
    # Commands of psql's own would not run on a plain connection.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("\\", "--"))]
    (folder / "database.sql").write_text("\n".join(lines) + "\n", "utf-8")


def restore(url: str, folder: Path) -> None:
    if url.startswith("sqlite"):
        shutil.copy(folder / "database.sqlite", url.removeprefix("sqlite:///"))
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
