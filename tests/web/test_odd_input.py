"""Generated and awkward input: none of it is a 500, and the parsers agree with their models."""

import json
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Form, Header, Request
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from surefoot import ApiError, IfMatch
from surefoot.rest.jsoncheck import check_json
from tests.web.shop import ANA, AUTHENTICATED, JSON, Note, Text, texts

one_app = settings(max_examples=100, suppress_health_check=list(HealthCheck))


def soup(*pieces, size=12):
    return st.lists(st.sampled_from(pieces), max_size=size).map("".join)


def passes(body):
    try:
        check_json(body)
    except ApiError:
        return False
    return True


def depth(value):
    children = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(children, list) else 0


tricky = soup("[", "]", "{", "}", '"', "\\", "\\ud800", "NaN", "I", "é", "😀", "\0")
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | tricky,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(values, values, st.integers(122, 129), st.booleans())
def test_depth_is_measured_as_the_json_module_would_nest(value, sibling, wraps, escaped):
    for level in range(wraps):
        value = {"[": value} if level % 2 else [value, sibling] if level == 2 else [[], value]
    assert passes(json.dumps(value, ensure_ascii=escaped).encode()) == (depth(value) <= 128)


@settings(max_examples=500)
@given(soup("\\ud83d", "\\uDE00", "\\\\", "ud83d", "\\u0041", '\\"', "\\ud7ff", "\\ue000", size=5))
def test_a_string_passes_exactly_if_it_can_be_encoded(content):
    body = f'"{content}"'
    is_whole = not any("\ud800" <= character <= "\udfff" for character in json.loads(body))
    assert passes(body.encode()) == is_whole


@settings(max_examples=500)
@given(soup("[", "]", "{", "}", '"', '"a"', ":", ",", "1", "NaN", "-Infinity", "\\", size=7))
def test_a_body_is_read_exactly_if_it_is_strict_json(body):
    def parses(**options):
        try:
            json.loads(body, **options)
        except ValueError:
            return False
        return True

    assert (passes(body.encode()) and parses()) == parses(parse_constant=int)


@pytest.fixture
def surefoot(make_surefoot):
    return make_surefoot(rate_limit_enabled=False)


@pytest.fixture
def routes(app):
    app.get("/value")(lambda: 1)

    @app.put("/value")
    async def write(note: Text, if_match: IfMatch):
        if_match.check(1)

    @app.post("/form")
    async def form(text: Annotated[str, Form()]): ...


media_types = soup(
    *(
        "application/json",
        "multipart/form-data",
        "text/html",
        "*",
        "/",
        "+json",
        ",",
        ";",
        " ",
        '"',
    ),
    *(
        "q=",
        "0",
        ".5",
        "nan",
        "1e999",
        "-1",
        "charset=",
        "charset*=",
        "boundary=",
        "utf-8",
        "\\",
        "é",
    ),
    '";' * 5000,
)
tags = soup('"', "W/", "W/*", '"*"', "*.", ",", " ", ".", "1", "a" * 24, "\\", "é")


@one_app
@given(media_types, media_types)
def test_any_accept_and_content_type_get_a_verdict(client, routes, accept, kind):
    headers = {"Accept": accept.encode("latin-1")}
    assert client.get("/value", headers=headers).status_code in (200, 406)
    headers = {"Content-Type": kind.encode("latin-1")}
    response = client.put("/value", content='{"text":"a"}', headers=headers)
    assert response.status_code in (200, 415)
    assert client.post("/form", content="text=a", headers=headers).status_code in (400, 415)


@one_app
@given(
    st.dictionaries(
        st.sampled_from(["application/json", "application/*", "*/*", "a/b"]),
        st.sampled_from(["0", "0.000", ".1", "1"]),
        min_size=1,
    )
)
def test_the_most_specific_range_decides(client, routes, weights):
    accept = ", ".join(f"{name} ; q={weight}" for name, weight in weights.items())
    ranked = [weights[n] for n in ("application/json", "application/*", "*/*") if n in weights]
    expected = 200 if ranked and float(ranked[0]) else 406
    assert client.get("/value", headers={"Accept": accept}).status_code == expected


@one_app
@given(tags)
def test_only_the_current_tag_matches(client, routes, header):
    sent = header.encode("latin-1")
    write = client.put("/value", json={"text": "a"}, headers={"If-Match": sent})
    read = client.get("/value", headers={"If-None-Match": sent})
    assert (write.status_code, read.status_code) == (412, 200)
    listed = client.get("/value").headers["etag"].encode() + b", " + sent
    assert client.put("/value", json={"text": "a"}, headers={"If-Match": listed}).status_code == 200


def multipart(value, charset):
    part = b'--b\r\nContent-Disposition: form-data; name="text"\r\n\r\n%b\r\n--b--\r\n' % value
    return part, {"Content-Type": f"multipart/form-data; boundary=b; charset={charset}"}


FORM = {"Content-Type": "application/x-www-form-urlencoded"}
UNSTORABLE = [
    *[(f"/path/{n}{t}", b"", {}) for n, t in enumerate(["%00", "%ED%A0%80", "%FF"])],
    *[(f"/query?text=q{n}{t}", b"", {}) for n, t in enumerate(["%00", "%ED%A0%80", "%FF"])],
    *[("/header", b"", {"text": text}) for text in (b"h\0", b"h\xed\xa0\x80")],
    *[
        ("/json", b'{"text":"j%b"}' % t, JSON)
        for t in (b"\\u0000", b"\0", b"\\udc00", b"\xed\xa0\x80")
    ],
    *[("/json", b'{"text":"k","\\ud800":1}', JSON)],
    *[("/form", b"text=f" + text, FORM) for text in (b"%00", b"%ED%A0%80", b"\xff")],
    ("/form", *multipart(b"m\0", "utf-8")),
    ("/form", *multipart(b"m\xed\xa0\x80", "utf-8")),
    ("/form", *multipart(b"m+2AA-", "utf-7")),
    (
        "/form",
        multipart(b"n+2AA-", "")[0],
        {"Content-Type": f"multipart/form-data; boundary=b;{' ' * 300}charset=utf-7"},
    ),
    ("/form", *multipart(b"o+2AA-", 'utf-7; x="; charset=utf-8')),
    ("/raw", b'{"text":"r\\u0000"}', JSON),
    ("/raw", b'{"text":"r\\ud800"}', JSON),
    ("/raw", b'{"text":', JSON),
]


@pytest.mark.parametrize("kind", ["async", "sync"])
def test_a_nul_or_lone_surrogate_is_refused_or_stored(make_surefoot, database_url, serve, kind):
    surefoot, app = make_surefoot(database_url), FastAPI(dependencies=AUTHENTICATED)
    surefoot.install(app)

    async def in_plain(text: str):
        return text

    async def in_header(text: Annotated[str, Header()]):
        return text

    async def in_form(text: Annotated[str, Form()]):
        return text

    async def in_json(note: Text):
        return note.text

    async def in_raw(request: Request):
        return (await request.json())["text"]

    sources = {"/path/{text}": in_plain, "/query": in_plain, "/header": in_header}
    for path, source in (sources | {"/form": in_form, "/json": in_json, "/raw": in_raw}).items():
        Sent = Annotated[str, Depends(source)]

        async def store(sent: Sent, session: Annotated[object, Depends(surefoot.session)]):
            session.add(Note(text=sent))
            await session.commit()
            return sent

        def store_sync(sent: Sent, session: Annotated[object, Depends(surefoot.sync_session)]):
            session.add(Note(text=sent))
            session.commit()
            return sent

        app.post(path)(store if kind == "async" else store_sync)

    client, stored, crashed = serve(app), [], []
    for number, (url, body, headers) in enumerate(UNSTORABLE):
        response = client.post(
            url, content=body, headers=headers | ANA | {"Idempotency-Key": f"{number}"}
        )
        if response.status_code == 200:
            stored.append(response.json()["data"])
        elif response.status_code not in (400, 415):
            crashed.append((url, body, response.status_code))
    assert crashed == []
    assert texts(surefoot) == stored
