import re
import signal
import sys

import httpx
import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBasic
from fastapi.testclient import TestClient

from surefoot import ApiError, ConfigurationError, Surefoot
from tests.cli.conftest import run
from tests.console.office import Office, Page, require_admin
from tests.support.server import Server
from tests.support.services import Postgres

READ_ONLY = ["/", "/operations", "/keys", "/limits?caller=ana", "/docs", "/openapi.json"]


class Trouble:
    """An operation, a key and a limit that each have an action waiting."""

    def __init__(self, office):
        self._office, self.id = office, office.start_unknown()
        office.send(failure=RuntimeError("It hung up."))
        office.send("/v1/reports")
        (key,) = office.surefoot.keys.list_sync()
        paths = [f"/operations/{self.id}/{action}" for action in ("resume", "accept", "close")]
        paths += [f"/operations/{office.start_failed(note='failed')}/retry"]
        paths += [f"/operations/{office.start(after='1h')}/cancel"]
        paths += [f"/keys/{key.id}/release", "/limits/reset?caller=ana&name=POST+/v1/reports"]
        result = {"result": '{"charge": "ch_9", "cents": 5}'}
        self.forms = {path: office.open(path).hidden | result for path in paths}
        self.pages = [*READ_ONLY, f"/operations/{self.id}", *paths]
        self.at_first = self.state()

    def state(self):
        self._office.settle()
        surefoot = self._office.surefoot
        used = [usage.used for usage in surefoot.usage_sync("ana", name="POST /v1/reports")]
        return surefoot.operations.list_sync(), [k.id for k in surefoot.keys.list_sync()], used

    def post_all(self, client, prefix="", **options):
        sent = (
            client.post(prefix + path, data=form, **options) for path, form in self.forms.items()
        )
        return {response.status_code for response in sent}


def test_the_guard_refuses_every_page_and_action(small):
    trouble = Trouble(small)
    small.client.cookies.clear()
    for path in trouble.pages:
        page = small.open(path, 401)
        assert "Admins only" in page.text and page.headers["WWW-Authenticate"] == "Cookie"
    assert trouble.post_all(small.client, "/ops") == {401}
    assert trouble.state() == trouble.at_first


def test_a_post_from_another_origin_is_refused(small):
    trouble = Trouble(small)
    for headers in [
        {"Origin": "https://other.example"},
        {"Origin": "http://testserver:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://testserver"},
    ]:
        assert trouble.post_all(small.client, "/ops", headers=headers) == {403}
    assert trouble.state() == trouble.at_first
    trouble.post_all(small.client, "/ops", headers={"Origin": "http://testserver"})
    assert all(now != first for now, first in zip(trouble.state(), trouble.at_first, strict=True))


def forbid():
    raise ApiError("FORBIDDEN")


def needs_a_header(x_admin: str = Header()):
    pass


def needs_a_password(credentials=Depends(HTTPBasic())):
    pass


@pytest.mark.parametrize(
    ("guard", "status"),
    [
        (forbid, 403),
        (needs_a_header, 403),
        (needs_a_password, 401),
        (lambda: False, 403),
        (lambda: 0, 403),
        (lambda: "", 403),
        (lambda: HTTPException(403), 403),
        (lambda: RedirectResponse("/login"), 403),
    ],
)
def test_each_way_to_refuse_refuses(open_office, sqlite_url, guard, status):
    assert "Refused" in open_office(sqlite_url, guard=guard).open("/", status).text


def test_a_guard_is_required():
    with pytest.raises(TypeError, match="guard"):
        Surefoot().console()
    with pytest.raises(ConfigurationError, match="needs a guard"):
        Surefoot().console(guard=None)


def test_a_guard_may_use_the_session_and_the_console_may_have_an_app_of_its_own(small):
    async def guard(session=Depends(small.surefoot.session)):
        await session.connection()

    small.app.mount("/other", small.surefoot.console(guard=guard))
    assert "Nothing needs" in Page(small.client.get("/other/")).text
    plain = FastAPI()
    plain.mount("/ops", small.surefoot.console(guard=require_admin))
    with TestClient(plain, cookies={"role": "admin"}, root_path="/api") as client:
        assert Page(client.get("/api/ops/")).link("Keys") == "/api/ops/keys"


def test_the_pages_load_nothing_and_are_absent_from_openapi(open_office, sqlite_url):
    office = open_office(sqlite_url, envelope=False)
    page = office.open("/")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert "/ops" not in office.client.get("/openapi.json").text


def test_the_console_adds_no_fault_to_the_apps_check(tmp_path, sqlite_url):
    (tmp_path / "main.py").write_text(
        "from fastapi import FastAPI\nfrom surefoot import Surefoot\n"
        f"app, surefoot = FastAPI(), Surefoot({sqlite_url!r})\nsurefoot.install(app)\n"
        "app.mount('/ops', surefoot.console(guard=lambda: None))"
    )
    run(sys.executable, "-m", "surefoot", "check", "main:app", cwd=tmp_path)


def test_the_stand_alone_console_needs_its_token_and_its_host(small: Office, sqlite_url):
    trouble = Trouble(small)
    command = [sys.executable, "-m", "surefoot", "console", "--port", "{port}"]
    server = Server(command=[*command, "--database", sqlite_url])
    with server, httpx.Client(base_url=server.url, follow_redirects=True, timeout=60) as client:
        assert client.get("/").status_code == 403
        (url,) = re.findall(r"http://127\.0\.0\.1:\d+/\?token=\S{40,}", server.log)
        for query in ({}, {"token": ""}, {"token": "wröng"}):
            assert {client.get(path, params=query).status_code for path in trouble.pages} == {403}
        assert trouble.post_all(client) == {403}

        page = Page(client.get(url))
        assert "1 operation needs a person" in page.text and "token" not in str(page.url)
        cookie = "; ".join(map("=".join, client.cookies.items()))
        rebound = {"Host": f"other.example:{server.port}", "Cookie": cookie}
        assert {client.get(path, headers=rebound).status_code for path in trouble.pages} == {403}
        assert client.get(url, headers=rebound).status_code == 403
        assert trouble.post_all(client, headers=rebound) == {403}
        assert trouble.post_all(client, headers={"Origin": "http://127.0.0.1"}) == {403}
        assert trouble.state() == trouble.at_first

        path = f"/operations/{trouble.id}/resume"
        assert "You resumed it" in Page(client.post(path, data=trouble.forms[path])).text
        assert small.operation(trouble.id).status == "SUCCEEDED"
        assert f"resumed the operation {trouble.id}" in server.log
        server._stop_with(signal.SIGINT, 60)
        assert server.exit_code == 0 and "Traceback" not in server.log


@pytest.mark.long
def test_a_lost_database_is_a_page_that_says_so():
    with Postgres(fsync=False) as postgres:
        surefoot = Surefoot(postgres.create_database())
        with TestClient(
            surefoot.console(guard=lambda: None), raise_server_exceptions=False
        ) as client:
            assert "Nothing needs a person" in Page(client.get("/")).text
            postgres.crash()
            assert "That did not work" in Page(client.get("/"), 503).text
