"""Write this release's databases: `python -m tests.releases.write`.

Run it once, as the last step before a release. Never rewrite the folder of an earlier one.
"""

import json
import logging
import shutil
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.faults.support import execute
from tests.releases import snapshots
from tests.releases.archive import serving
from tests.support.server import PROJECT_ROOT
from tests.support.services import Postgres, wait_until


def keyed(key, url, *, headers=None, **content):
    headers = {"Idempotency-Key": key, **(headers or {})}
    return {"method": "POST", "url": url, "headers": headers, **content}


def get(url):
    return {"method": "GET", "url": url}


def for_account(account):
    headers = {"Authorization": "ana", "X-Account": account}
    return keyed("account", "/v1/accounts/7/notes", json={"title": "j"}, headers=headers)


# Each with the status of its first answer. The extra fields put the fingerprint's rules on record.
_KEYED = [
    (201, keyed("json", "/v1/notes?z=1&a=2", json={"title": "crème", "z": [1.50, None], "a": {}})),
    (201, keyed("header", "/v1/notes", json={"title": "b"}, headers={"X-Shelf": "top"})),
    (201, keyed("in the object store", "/v1/notes?repeat=8200", json={"title": "c"})),
    (201, keyed("form", "/v1/forms", data={"title": "d", "a": "1"})),
    (201, keyed("multipart", "/v1/forms", data={"title": "e"}, files={"scan": "content"})),
    (409, keyed("stored failure", "/v1/regrets", json={"title": "f"})),
    (500, keyed("unknown outcome", "/v1/mails")),
    (403, keyed("derived key", "/v1/charges")),
    (500, keyed("committed, not answered", "/v1/letters", json={"title": "i"})),
    (201, for_account("A")),
    (422, for_account("B")),
]
_COPY = keyed("finished", "/v1/copies", json={"title": "g"})
_IMPORT = keyed("batch", "/v1/imports", json=[{"title": "h"}, {"title": ""}])
_PENDING = keyed("pending", "/v1/copies", json={"title": "pending"})
_PAUSED = keyed("paused", "/v1/reminders", json={"title": "paused"})


def fill(url: str, objects: Path) -> dict:
    """Use the app, and give what a later release must answer."""
    with serving(url, objects) as client:
        for status, request in _KEYED:
            assert (response := client.request(**request)).status_code == status, response.text
        copy, batch = (client.request(**each).headers["location"] for each in (_COPY, _IMPORT))
        file = snapshots.finished(client, copy)["result"]["url"]
        assert snapshots.finished(client, batch)["status"] == "FAILED"
        paused = client.request(**_PAUSED).headers["location"]
        wait_until(lambda: _is_asleep(url), 60, "not paused")
        assert [client.get("/v1/reports").status_code for _ in range(2)] == [200, 200]
    with serving(url, objects, operations_runner=False) as client:
        pending = client.request(**_PENDING).headers["location"]
        cursor = client.get("/v1/notes:listByCursor?size=2").json()["meta"]["cursor"]["next"]
        requests = [request for _, request in _KEYED] + [_COPY, _IMPORT, _PENDING, _PAUSED]
        requests += map(
            get, [copy, batch, file, pending, f"/v1/notes:listByCursor?cursor={cursor}"]
        )
        exchanges = [
            {"request": request, "answer": snapshots.summary(client.request(**request))}
            for request in requests
        ]
    return {"written_at": time.time(), "pending": pending, "paused": paused, "exchanges": exchanges}


def _is_asleep(url: str) -> bool:
    own = "surefoot_" if url.startswith("sqlite") else "surefoot."
    return bool(execute(url, f"SELECT 1 FROM {own}operations WHERE wake_at IS NOT NULL"))


def main() -> None:
    logging.disable(logging.ERROR)
    # Not the installed version, which may be an earlier release's.
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    release = snapshots.HERE / project["version"]
    with TemporaryDirectory() as scratch, Postgres(fsync=False) as postgres:
        urls = {"sqlite": f"sqlite:///{scratch}/app.db", "postgresql": postgres.create_database()}
        for kind, url in urls.items():
            (folder := Path(scratch, "release", kind)).mkdir(parents=True)
            expected = fill(url, folder / "objects")
            snapshots.save(url, folder, postgres.binaries / "pg_dump")
            with serving(url, folder / "objects", skew=2 * 3600) as client:
                expected["resumed"] = snapshots.finished(client, expected["paused"])["result"]
            (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.rmtree(release, ignore_errors=True)
        shutil.copytree(Path(scratch, "release"), release)
    print(f"Wrote {release}")


if __name__ == "__main__":
    main()
