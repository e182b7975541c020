"""`surefoot check` and `surefoot openapi`, on apps that have no database."""

import json
import re
import sys
from types import ModuleType
from typing import Annotated, Any, Literal

import pytest
from click.testing import CliRunner
from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Security
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, Field, create_model

from surefoot import (
    Batch,
    Caller,
    Collection,
    CursorPage,
    Deprecation,
    Page,
    Surefoot,
    patch_model,
    policy,
)
from surefoot.check.rules import RULE_NAMES
from surefoot.cli import main
from tests.openapi.support import SIGNED_IN, Order, authenticate, make_app, valid_document


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, app, *options):
        monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
        module.app = app
        return CliRunner().invoke(main, [command, "shop:app", *options], catch_exceptions=False)

    return run


def faults(result):
    found = re.findall(r"^(.+?) \[([a-z-]+)\] (.+)$", result.stdout, re.MULTILINE)
    assert result.exit_code == (1 if found else 0), result.output
    return found


def nothing(): ...
def takes_array(orders: list[Order]): ...
def takes_merge_patch(order: Annotated[Order, Body(media_type="application/merge-patch+json")]): ...
def takes_json_patch(op: Annotated[list[dict], Body(media_type="application/json-patch+json")]): ...
def gives_array() -> list[Order]: ...
def gives_wrapped_array() -> create_model("Orders", items=list[Order]): ...
def takes_whole_model(order: Order): ...
def takes_dict(changes: dict): ...
def gives_no_meta(limit: Annotated[int, Query(le=50)] = 10) -> list[Order]: ...
def gives_own_page(page: int = 0) -> create_model("Orders", items=list[Order], total=int): ...
def has_no_cap(page: int = 0, size: int = 10) -> Page[Order]: ...
def has_no_cap_if_sent(per_page: int | None = None) -> Page[Order]: ...
def drops_the_page(page: Annotated[Any, Depends(Collection(Order).by_page)]) -> list[Order]: ...


def app_with(route, handler=nothing, dependencies=(SIGNED_IN,), **options):
    app, _ = make_app(**options)
    method, path = route.split()
    app.add_api_route(path, handler, methods=[method], dependencies=list(dependencies))
    return app


OTHER_SCHEME = Depends(APIKeyHeader(name="X-Key"))
FAULTY = [
    ("version", "GET /orders/{id}", nothing, [], "/v1"),
    ("version", "GET /api/v1/orders/{id}", nothing, [], "/v1"),
    ("version", "GET /v1x/orders/{id}", nothing, [], "/v1"),
    ("naming", "GET /v1/line-items/{id}", nothing, [], "camelCase"),
    ("naming", "GET /v1/Orders/{id}", nothing, [], "'Orders'"),
    ("naming", "POST /v1/orders/{id}:mark_paid", nothing, [SIGNED_IN], "'mark_paid'"),
    ("plural", "GET /v1/order/{id}", nothing, [], "'order'"),
    ("plural", "GET /v1/users/{user}/homeAddress/{id}", nothing, [], "'homeAddress'"),
    ("plural", "POST /v1/order:batchCreate", nothing, [SIGNED_IN], "plural"),
    ("plural", "POST /v1/orders/{id}/cancel", nothing, [SIGNED_IN], ":cancel"),
    ("patch-format", "PATCH /v1/orders/{id}", takes_merge_patch, [SIGNED_IN], "patch_model"),
    ("patch-format", "PATCH /v1/orders/{id}", takes_json_patch, [SIGNED_IN], "patch_model"),
    ("patch-format", "PATCH /v1/orders/{id}", takes_array, [SIGNED_IN], "patch_model"),
    ("patch-format", "PATCH /v1/orders/{id}", takes_whole_model, [SIGNED_IN], "patch_model"),
    ("patch-format", "PATCH /v1/orders/{id}", takes_dict, [SIGNED_IN], "patch_model"),
    ("bare-batch", "POST /v1/orders:batchCreate", takes_array, [SIGNED_IN], "Batch[Item]"),
    ("paging", "GET /v1/orders", gives_array, [], "by_page"),
    ("paging", "GET /v1/orders", gives_wrapped_array, [], "by_page"),
    ("paging", "GET /v1/orders", gives_no_meta, [], "meta has no page"),
    ("paging", "GET /v1/orders", gives_own_page, [], "meta has no page"),
    ("paging", "GET /v1/orders", drops_the_page, [], "meta has no page"),
    ("paging", "GET /v1/orders", has_no_cap, [], "'size' has no maximum"),
    ("paging", "GET /v1/orders", has_no_cap_if_sent, [], "'per_page' has no maximum"),
    ("anonymous-key", "POST /v1/orders", nothing, [], 'key="ignored"'),
    ("security-scheme", "GET /v1/orders/{id}", nothing, [OTHER_SCHEME], "APIKeyHeader"),
    ("ttl", "POST /v1/orders", nothing, [SIGNED_IN, policy(ttl="25h")], "25h"),
]


def test_every_rule_has_a_faulty_app():
    assert {case[0] for case in FAULTY} | {"snapshot"} == set(RULE_NAMES)


@pytest.mark.parametrize(("rule", "route", "handler", "dependencies", "fix"), FAULTY)
def test_a_fault_is_named_with_its_route_and_fix_unless_waived(
    run, rule, route, handler, dependencies, fix
):
    [(where, tripped, message)] = faults(run("check", app_with(route, handler, dependencies)))
    assert (where, tripped) == (route, rule)
    assert fix in message
    assert not faults(run("check", app_with(route, handler, [*dependencies, policy(waive=rule)])))


def test_an_app_that_keeps_the_conventions_passes(run):
    app, _ = make_app()
    orders, router = Collection(Order, sort=["name"]), APIRouter(dependencies=[SIGNED_IN])

    @router.get("/orders")
    def by_page(page: Annotated[Any, Depends(orders.by_page)]) -> Page[Order]: ...
    @router.get("/events")
    def own_paging(limit: Annotated[int | None, Query(le=50)] = None) -> Page[Order]: ...
    @router.get("/orders:listByCursor")
    def by_cursor(page: Annotated[Any, Depends(orders.by_cursor)]) -> CursorPage[Order]: ...
    @router.get("/fit")
    def no_list(size: int) -> create_model("Fit", shoes=list[str], note=str): ...
    @router.patch("/baskets/{id}")
    def change_or_touch(patch: patch_model(Order) | None = None): ...
    @router.post("/orders:batchCreate")
    def batch(batch: Batch[Order]) -> list[Order]: ...
    @router.patch("/orders/{id}")
    def change(patch: patch_model(Order)): ...

    router.put("/orders/{id}/tags")(takes_array)
    router.post("/orders/{id}:markPaid")(nothing)
    for path in ("status", "me/orders/{id}", "people/{id}", "skus/{id}", "ordersByDay/{day}"):
        router.get(f"/{path}")(nothing)
    app.include_router(router, prefix="/v1")
    for version in "v1beta", "v2alpha1":
        app.get(f"/{version}/orders/{{id}}")(nothing)
    app.get("/health_check", include_in_schema=False)(nothing)
    app.post("/v2/hooks", dependencies=[policy(key="ignored")])(nothing)
    result = run("check", app)
    assert not faults(result)
    assert "No faults." in result.stdout


def test_a_waiver_covers_one_route_and_must_name_a_rule(run):
    app = app_with("GET /a", dependencies=[policy(waive=["version", "plurals"])])
    app.get("/b")(nothing)
    assert [fault[:2] for fault in faults(run("check", app))] == [
        ("GET /a", "waive"),
        ("GET /b", "version"),
    ]


def test_protection_only_is_held_to_safety_and_not_to_style(run):
    app = app_with("POST /new_order", takes_array, [], envelope=False)
    assert not faults(run("check", app))
    app.post("/pay", dependencies=[policy(key="required")])(nothing)
    assert [fault[:2] for fault in faults(run("check", app))] == [("POST /pay", "anonymous-key")]


def test_the_table_tells_guests_and_optional_callers_from_authenticated_ones(run):
    async def from_middleware(request: Request) -> Caller | None: ...

    surefoot = Surefoot(authenticate=from_middleware)
    surefoot.install(app := FastAPI())
    surefoot.operation("orders.ship")(lambda: None)
    app.post("/v1/accounts", dependencies=[policy(guests=True)])(nothing)
    app.post("/v1/orders", dependencies=[Depends(from_middleware)])(nothing)
    result = run("check", app)
    table = result.stdout.partition("\n\n")[0]
    rows = {row[0]: row[1:4] for row in (re.split("  +", line) for line in table.splitlines())}
    assert rows["POST /v1/accounts"] == ["guest", "never twice", "optional, 24h"]
    assert rows["POST /v1/orders"] == ["optional", "never twice", "optional, 24h"]
    assert rows["POST /v1/operations/{id}:cancel"][1] == "idempotent"
    assert not faults(result)


@pytest.mark.parametrize(
    ("overlap", "options", "refusal"),
    [
        ("48h", {"ttl": "48h"}, None),
        ("none", {"ttl": "72h"}, None),
        ("30h", {"ttl": "48h"}, "POST /v1/orders is 48h, above APP_JWT_ROTATION_OVERLAP"),
        ("1h", {}, "APP_IDEMPOTENCY_TTL is 24h, above APP_JWT_ROTATION_OVERLAP"),
    ],
)
def test_a_ttl_is_held_to_the_overlap_that_is_set(run, monkeypatch, overlap, options, refusal):
    monkeypatch.setenv("APP_JWT_ROTATION_OVERLAP", overlap)
    result = run("check", app_with("POST /v1/orders", nothing, [SIGNED_IN, policy(**options)]))
    assert result.exit_code == (1 if refusal else 0)
    assert (refusal or "No faults.") in result.output


def test_a_default_ttl_above_a_day_is_a_fault_of_each_keyed_route(run):
    app = app_with("POST /v1/orders", idempotency_ttl="2d")
    app.get("/v1/status")(nothing)
    assert [fault[:2] for fault in faults(run("check", app))] == [("POST /v1/orders", "ttl")]


def test_the_table_shows_what_each_route_really_has(run):
    app, surefoot = make_app(rate_limit="100/minute")

    def writes(session: Annotated[Any, Depends(surefoot.session)]): ...

    for path, handler, options in [
        ("a", writes, {"key": "required", "ttl": "2h", "limits": "5/second"}),
        ("b", writes, {"outside_effects": True, "limits": lambda caller: None}),
        ("c", nothing, {"rate_limited": False}),
        ("d", nothing, {"rerun_safe": True}),
        ("e", writes, {"key": "ignored"}),
    ]:
        app.post(f"/v1/{path}", dependencies=[SIGNED_IN, policy(**options)])(handler)
    app.post("/v1/f")(writes)
    app.mount("/v2", inner := FastAPI())
    inner.get("/g")(nothing)
    app.add_route("/v3/h", nothing, methods=["POST"])
    table = run("check", app).stdout.partition("\n\n")[0]
    assert [re.split("  +", line) for line in table.splitlines()[1:]] == [
        ["POST /v1/a", "authenticated", "once, answer follows", "required, 2h", "100/1m, 5/1s"],
        ["POST /v1/b", "authenticated", "never twice", "optional, 24h", "100/1m, by caller"],
        ["POST /v1/c", "authenticated", "never twice", "optional, 24h", "none"],
        ["POST /v1/d", "authenticated", "may rerun", "optional, 24h", "100/1m"],
        ["POST /v1/e", "authenticated", "unprotected", "ignored", "100/1m"],
        ["POST /v1/f", "anonymous", "unprotected", "refused", "100/1m"],
        ["GET /v2/g", "anonymous", "idempotent", "-", "100/1m"],
        ["POST /v3/h", "anonymous", "unprotected", "refused", "100/1m"],
    ]


# The snapshot


def drift(run, old, new):
    assert run("openapi", old).exit_code == 0
    assert not faults(run("check", old))
    found = faults(run("check", new))
    assert {rule for _, rule, _ in found} <= {"snapshot"}
    return [message for _, _, message in found]


def taking(**fields):
    def create(order: create_model("Order", **fields)): ...

    return app_with("POST /v1/orders", create)


def giving(**fields):
    def read() -> create_model("Order", **fields): ...

    return app_with("GET /v1/orders/{id}", read)


def at_most(length):
    return Annotated[str, Field(max_length=length)]


def line(**fields):
    return list[create_model("Line", **fields)]


@pytest.mark.parametrize(
    ("old", "new", "if_sent", "if_given"),
    [
        ({}, {"x": (int, 0)}, "addition", "addition"),
        ({}, {"x": int}, "breaking", "addition"),
        ({"x": int}, {}, "breaking", "breaking"),
        ({"x": int}, {"x": str}, "breaking", "breaking"),
        ({"x": int}, {"x": int | None}, "addition", "breaking"),
        ({"x": int | None}, {"x": int}, "breaking", "other"),
        ({"x": int}, {"x": (int, 0)}, "addition", "breaking"),
        ({"x": (int, 0)}, {"x": int}, "breaking", "other"),
        ({"x": (int, 0)}, {"x": (int, 1)}, "breaking", "other"),
        ({"x": at_most(5)}, {"x": at_most(9)}, "addition", "breaking"),
        ({"x": at_most(9) | None}, {"x": at_most(5) | None}, "breaking", "other"),
        ({"x": str}, {"x": at_most(5)}, "breaking", "other"),
        ({"x": Literal["a"]}, {"x": Literal["a", "b"]}, "addition", "breaking"),
        ({"x": Literal["a", "b"]}, {"x": Literal["a"]}, "breaking", "other"),
        ({"x": str}, {"x": Literal["a"]}, "breaking", "other"),
        ({"x": object}, {"x": int}, "breaking", "other"),
        ({"x": line(y=int)}, {"x": line(y=str)}, "breaking", "breaking"),
        ({"x": tuple[line(y=int)]}, {"x": tuple[line(y=str)]}, "breaking", "breaking"),
        ({"x": dict[str, int]}, {"x": dict[str, int | str]}, "addition", "breaking"),
    ],
)
def test_a_change_of_a_field_is_judged_by_its_direction(run, old, new, if_sent, if_given):
    for build, kind in (taking, if_sent), (giving, if_given):
        worst = drift(run, build(id=int, **old), build(id=int, **new))[0]
        assert re.match(rf"{kind}: .*\.x\b", worst)


def plain(q: int = 0): ...
def with_optional(q: int = 0, r: int = 0): ...
def with_required(r: int, q: int = 0): ...
def with_ceiling(q: Annotated[int, Query(le=5)] = 0): ...


def orders(handler=plain, dependencies=(SIGNED_IN,), **options):
    app, _ = make_app()
    app.post("/v1/orders", name="create", dependencies=list(dependencies), **options)(handler)
    return app


@pytest.mark.parametrize(
    ("change", "worst"),
    [
        ({"handler": with_optional}, "addition: query parameter r is new."),
        ({"handler": with_required}, "breaking: query parameter r is now required."),
        ({"handler": nothing}, "breaking: query parameter q was removed."),
        ({"handler": with_ceiling}, "breaking: query parameter q: maximum went from null to 5"),
        ({"status_code": 201}, "breaking: the status 200 was removed."),
        ({"summary": "Make one"}, "other: descriptions, names or metadata changed."),
        ({"operation_id": "make"}, "other: the operationId changed"),
        ({"dependencies": [Security(authenticate, scopes=["admin"])]}, "breaking: the route needs"),
        ({"dependencies": [SIGNED_IN, policy(ttl="1h")]}, "breaking: keys expire after 3600"),
        ({"dependencies": [SIGNED_IN, policy(key="required")]}, "breaking: header parameter idem"),
        ({"dependencies": [SIGNED_IN, policy(key="ignored")]}, "breaking: header parameter idem"),
        ({"dependencies": [SIGNED_IN, policy(errors="RESOURCE_NOT_FOUND")]}, "addition: the error"),
    ],
)
def test_a_change_of_an_operation_is_told(run, change, worst):
    assert drift(run, orders(), orders(**change))[0].startswith(worst)


def test_breaking_changes_come_before_additions_with_the_way_to_accept_them(run):
    run("openapi", app_with("GET /v1/orders/{id}"), "--output", "api/v1.json")
    result = run("check", app_with("GET /v1/baskets/{id}"), "--snapshot", "api/v1.json")
    assert faults(result) == [
        ("GET /v1/orders/{id}", "snapshot", "breaking: the route was removed."),
        ("GET /v1/baskets/{id}", "snapshot", "addition: the route is new."),
    ]
    assert "surefoot openapi shop:app -o api/v1.json" in result.stdout


def test_renaming_a_path_parameter_or_a_model_that_contains_itself_breaks_nothing(run):
    class Tree(BaseModel):
        id: int
        branches: list["Tree"]

    class Node(BaseModel):
        id: int
        branches: list["Node"]

    def old(id: int) -> Tree: ...
    def new(tree: int) -> Node: ...

    changes = drift(run, app_with("GET /v1/trees/{id}", old), app_with("GET /v1/trees/{tree}", new))
    assert {change.partition(":")[0] for change in changes} == {"other"}


def retiring(sunset):
    app = app_with("GET /v2/orders/{id}")
    if sunset:
        deprecated = policy(deprecated=Deprecation("2020-01-01", sunset=sunset))
        app.post("/v1/orders", dependencies=[SIGNED_IN, deprecated])(takes_whole_model)
    return app


def test_a_route_may_go_once_its_sunset_has_passed(run):
    assert drift(run, retiring("2021-01-01"), retiring(None)) == []
    [told] = drift(run, retiring("2999-01-01"), retiring(None))
    assert told.startswith("breaking: the route was removed before its sunset, 2999-01-01")


def test_a_route_that_went_hides_no_other_change(run):
    (retitled := retiring(None)).title = "Another"
    assert drift(run, retiring("2021-01-01"), retitled)[0].startswith("other: descriptions")
    assert "breaking: the route was removed." in drift(run, retiring("2021-01-01"), orders())


@pytest.mark.parametrize(("sunset", "kind"), [("2998-01-01", "breaking"), ("3000-01-01", "other")])
def test_bringing_a_sunset_forward_is_breaking(run, sunset, kind):
    [told] = drift(run, retiring("2999-01-01"), retiring(sunset))
    assert told.startswith(f"{kind}: its sunset went from 2999-01-01")


def test_drift_can_be_waived_for_one_route(run):
    waiving = orders(with_required, [SIGNED_IN, policy(waive="snapshot")])
    assert drift(run, orders(), waiving) == []


def test_the_snapshot_covers_mounted_apps(run, tmp_path):
    def versions(**fields):
        app, _ = make_app()
        for prefix, model in ("/v1", Order), ("/v2", create_model("Order", **fields)):
            app.mount(prefix, inner := FastAPI())
            inner.get("/basket", response_model=model, name=prefix[1:])(nothing)
        return app

    run("openapi", versions(id=int))
    snapshot = json.loads((tmp_path / "openapi.json").read_text())
    assert valid_document(type("Saved", (), {"openapi": lambda: snapshot}))["paths"].keys() == {
        "/v1/basket",
        "/v2/basket",
    }
    assert {fault[0] for fault in faults(run("check", versions(id=str)))} == {"GET /v2/basket"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snapshot_may_be_reformatted_or_saved_with_a_byte_order_mark(run, tmp_path, encoding):
    document = json.loads(run("openapi", orders(), "-o", "-").stdout)
    (tmp_path / "openapi.json").write_text(json.dumps(document, sort_keys=True), encoding)
    assert not faults(run("check", orders()))
    assert faults(run("check", orders(with_required)))


@pytest.mark.parametrize("command", [("check", "--snapshot"), ("openapi", "--output")])
def test_a_file_that_is_no_snapshot_is_refused_in_one_line_and_left_alone(run, tmp_path, command):
    (tmp_path / "package.json").write_text('{"name": "shop"}')
    result = run(command[0], orders(), command[1], "package.json")
    assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
    assert "package.json" in result.output
    assert (tmp_path / "package.json").read_text() == '{"name": "shop"}'


def test_a_snapshot_that_is_named_but_missing_is_not_a_pass(run):
    result = run("check", orders(), "--snapshot", "gone.json")
    assert result.exit_code != 0
    assert "gone.json" in result.output
