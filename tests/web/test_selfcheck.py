"""A FastAPI that has moved what the gates need is refused, and no handler runs on it."""

import subprocess
import sys

import pytest

PROGRAM = """
import dataclasses
import fastapi.dependencies.utils as utils
from fastapi import APIRouter, Depends, FastAPI, routing
from fastapi.testclient import TestClient

def solving(change):
    solve = routing.solve_dependencies
    async def solve_changed(*, dependant, **options):
        changed = dataclasses.replace(dependant, dependencies=change(dependant.dependencies))
        return await solve(dependant=changed, **options)
    routing.solve_dependencies = solve_changed

%s

from surefoot import ConfigurationError, Surefoot

app, router = FastAPI(), APIRouter()
router.post("/notes")(lambda: print("served"))
app.include_router(router)
try:
    Surefoot("sqlite:///app.db").install(app)
    with TestClient(app):
        print("started")
except ConfigurationError as error:
    print(error)
    # As on a server that runs no lifespan.
    if "cannot protect" in str(error):
        assert TestClient(app, raise_server_exceptions=False).post("/notes").status_code == 500
"""

CHANGES = {
    "a function is gone": "del utils.solve_dependencies",
    "dependencies are solved in another order": "solving(lambda nodes: nodes[::-1])",
    "dependencies are not shared": (
        "solving(lambda nodes: [dataclasses.replace(n, use_cache=False) for n in nodes])"
    ),
    "dependencies are copied when a route is made": """
make = routing.get_request_handler
routing.get_request_handler = lambda dependant, **o: make(dataclasses.replace(dependant), **o)
""",
    "a route is served past its app": """
async def handle(route, scope, receive, send):
    await routing.request_response(route.get_route_handler())(scope, receive, send)
routing.APIRoute.handle = handle
""",
    "included routers are kept in a new kind of route": """
from starlette.routing import BaseRoute
class Included(BaseRoute):
    def __init__(self, router):
        self.matches, self.handle = router.routes[0].matches, router.routes[0].handle
APIRouter.include_router = lambda self, router, **_: self.routes.append(Included(router))
""",
}


def run(change, directory):
    command = [sys.executable, "-c", PROGRAM % change]
    ran = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    (line,) = ran.stdout.splitlines()
    return line


def test_an_unchanged_fastapi_starts(tmp_path):
    assert run("", tmp_path) == "started"


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_fastapi_stops_start_up_and_serves_nothing(change, tmp_path):
    line = run(CHANGES[change], tmp_path)
    assert "FastAPI" in line
    assert "Upgrade Surefoot" in line
