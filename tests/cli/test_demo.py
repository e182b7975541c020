import os
import re
import socket
import sys

import httpx
import pytest

from tests.cli.conftest import JWT_SECRET, SUREFOOT, run
from tests.support.server import PROJECT_ROOT, Server
from tests.support.services import free_port, wait_until


def demo(directory, *options, surefoot=SUREFOOT, **env):
    return Server(
        command=[surefoot, "demo", "--port", "{port}", *options],
        cwd=directory,
        env={"WORKLOGS_JWT_SECRET": "", **env},
    )


def printed_token(server):
    return re.findall(r"TOKEN=(\S+)", server.log)[-1]


def create(server, token):
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "boot"}
    url = f"{server.url}/v1/worklogs"
    return httpx.post(url, json={"title": "Boot"}, headers=headers, timeout=60)


def test_a_keyed_write_is_replayed_after_a_kill(tmp_path):
    with demo(tmp_path) as server:
        first_token = printed_token(server)
        first = create(server, first_token)
        server.kill()
        server.start()
        retry = create(server, printed_token(server))
        # There is no built-in secret: each run makes its own.
        assert create(server, first_token).status_code == 401
    assert (first.status_code, retry.status_code, retry.content) == (201, 201, first.content)
    assert retry.headers["Idempotent-Replayed"] == "true"
    assert "server" not in first.headers
    assert len(first.headers.get_list("date")) == 1
    assert (tmp_path / "worklogs.db").exists()


def test_the_printed_lines_work_on_four_workers_and_an_empty_database(tmp_path, database_url):
    with demo(tmp_path, "--database", database_url, "--workers", "4") as server:
        wait_until(lambda: server.log.count("startup complete") == 4, 120, "workers missing")
        lines = re.findall(r"^  (\S.*)", server.log.replace("\\\n", ""), re.MULTILINE)
        set_token, post, listing, anonymous, _ = lines

        def shell(line):
            return run("sh", "-c", f"{set_token}\n{line}").stdout.lower()

        first, second = shell(post), shell(post)
        assert first.startswith("http/1.1 201") and "idempotent-replayed" not in first
        assert second.startswith("http/1.1 201") and "idempotent-replayed: true" in second
        assert '"total":1,' in shell(listing)
        assert shell(anonymous).startswith("http/1.1 401")
        assert server.terminate() == 0
        assert "Traceback" not in server.log


def test_the_printed_lines_kill_a_payment_that_then_finishes_by_itself(tmp_path):
    def printed():
        lines = re.findall(r"^  (\S.*)", server.log.replace("\\\n", ""), re.MULTILINE)
        return lines[-7], *lines[-2:]

    with demo(tmp_path, APP_IDEMPOTENCY_LEASE="2s") as server:
        set_token, pay, kill = printed()
        assert kill.endswith(f" {server.pid}")
        run("sh", "-c", f"{set_token}\n{pay}\n{kill}")
        wait_until(lambda: not server.running, 30, "It was not killed")
        server.start()
        wait_until(lambda: "not charged again" in server.log, 60, "It did not finish")
        set_token, pay, _ = printed()
        assert '"status":"PAID"' in run("sh", "-c", f"{set_token}\n{pay}\nwait").stdout
        assert server.log.count("Provider: charged") == 1


def test_the_printed_operations_command_reads_the_demos_database(tmp_path):
    with demo(tmp_path) as server:
        command = re.search(r"from this directory: (.*)", server.log)[1]
        assert run("sh", "-c", command, cwd=tmp_path).stderr == "No operations found.\n"


def test_the_printed_operations_command_leaves_out_a_query(tmp_path):
    with demo(tmp_path, "--database", "sqlite:///worklogs.db?timeout=7") as server:
        assert "--database YOUR_DATABASE_URL" in server.log and "timeout=7" not in server.log


def test_make_run_installs_the_postgresql_drivers():
    commands = run("make", "--dry-run", "--always-make", "run", cwd=PROJECT_ROOT).stdout
    assert "'.[postgres,sample]'" in commands


def test_a_client_cannot_escape_its_limit_by_naming_an_address(tmp_path):
    with demo(tmp_path, APP_RATE_LIMIT="1/day") as server:
        answers = [
            httpx.get(f"{server.url}/v1/status", headers={"X-Forwarded-For": f"203.0.113.{n}"})
            for n in range(3)
        ]
    assert answers[0].json()["data"] == {"status": "UP"}
    assert 429 in [answer.status_code for answer in answers]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("APP_RATE_LIMIT=lots", "APP_RATE_LIMIT is lots"),
        ("APP_IDEMPOTENCY_TTL=48h", "APP_JWT_ROTATION_OVERLAP (24h)"),
        ("APP_DATABASE_URL=postgres://me:hunter2@127.0.0.1:{port}/x", "database cannot be used"),
    ],
)
def test_a_wrong_setting_stops_the_demo_in_one_line(tmp_path, setting, named):
    command = [SUREFOOT, "demo", "--workers", 2, "--port", free_port()]
    ran = run("env", setting.format(port=free_port()), *command, cwd=tmp_path, succeeds=False)
    (line,) = (ran.stdout + ran.stderr).splitlines()
    assert named in line
    assert "hunter2" not in line


def test_a_port_in_use_is_one_line(mistake):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in mistake("demo", "--port", taken.getsockname()[1])


@pytest.mark.parametrize("wrong", [{"APP_IDEMPOTENCY_TTL": "96h"}, {"WORKLOGS_JWT_SECRET": ""}])
def test_a_wrong_setting_stops_uvicorn_in_one_line(sqlite_url, wrong):
    env = {**os.environ, "APP_DATABASE_URL": sqlite_url, "WORKLOGS_JWT_SECRET": JWT_SECRET, **wrong}
    uvicorn = [sys.executable, "-m", "uvicorn", "surefoot.sample.app:app", "--log-level", "error"]
    ran = run(*uvicorn, "--port", free_port(), env=env, succeeds=False)
    ours, uvicorns = ran.stderr.splitlines()
    assert next(iter(wrong)) in ours
    assert "startup failed" in uvicorns
