"""The README's app gives the responses that the README shows for its `curl` lines."""

import re
import runpy
from pathlib import Path

from fastapi.testclient import TestClient
from sqlalchemy import text

README = (Path(__file__).parent.parent / "README.md").read_text()


def block(language):
    (found,) = re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
    return found


def test_the_second_curl_line_gets_a_replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(block("python"))
    module = runpy.run_path("app.py")

    replays = []
    with TestClient(module["app"]) as client:
        for exchange in block("console").split("\n\n"):
            command, status, *headers, body = exchange.splitlines()
            method, path = re.search(r"-X (\w+) 'localhost:8000(.*?)'", command).groups()
            sent = dict(re.findall(r"-H '(.*?): (.*?)'", command))
            response = client.request(method, path, headers=sent)

            assert f"HTTP/1.1 {response.status_code} {response.reason_phrase}" == status
            assert response.text == body
            assert set(headers) <= {f"{name}: {value}" for name, value in response.headers.items()}
            replays.append(response.headers.get("Idempotent-Replayed"))
        with module["surefoot"].engine.connect() as connection:
            assert connection.scalar(text("SELECT count(*) FROM orders")) == 1
    assert replays == [None, "true"]
