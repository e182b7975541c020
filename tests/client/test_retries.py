"""The retry rule, against answers that a test writes out: a gateway's, and the rarer errors."""

import gzip
import json
import pickle
import ssl
import time

import pytest

from surefoot.client import GaveUp, RetryTransport


def envelope(code, retryable):
    return {"success": False, "error": {"code": code, "retryable": retryable}, "meta": {}}


def problem(code, retryable):
    return {"type": "about:blank", "code": code, "retryable": retryable}


@pytest.fixture
def answer(httpx):
    """A response that is still to be read, as one from the network is."""

    def answer(status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))

    return answer


@pytest.fixture
def sent():
    return []


@pytest.fixture
def scripted(connect, httpx, sent):
    """A client that gets these answers or errors, and then successes."""

    def scripted(*script, **options):
        def handle(request):
            sent.append(request)
            step = script[len(sent) - 1] if len(sent) <= len(script) else httpx.Response(201)
            if isinstance(step, Exception):
                raise step
            return step

        return connect("http://shop.test", httpx.MockTransport(handle), **options)

    return scripted


def keys(requests):
    return [request.headers.get("Idempotency-Key") for request in requests]


def test_each_write_gets_a_key_of_its_own_and_a_read_none(scripted, sent):
    client = scripted()
    for method in ("POST", "POST", "PATCH", "PUT", "DELETE", "GET", "HEAD"):
        client.request(method, "/")
    assert len(set(keys(sent[:5])) - {None}) == 5
    assert keys(sent[5:]) == [None, None]


def test_the_callers_key_is_kept(scripted, answer, sent):
    scripted(answer(502)).request("POST", "/", headers={"idempotency-key": "mine"})
    assert keys(sent) == ["mine", "mine"]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (429, envelope("RATE_LIMIT_EXCEEDED", True)),
        (503, problem("DEPENDENCY_UNAVAILABLE", True)),
        (409, envelope("IDEMPOTENT_IN_FLIGHT", False)),
        (502, b"<html>\xff Bad Gateway"),
        (504, {"error": {"code": "TIMEOUT"}}),
        (429, ["slow down"]),
    ],
)
def test_a_passing_failure_is_retried_under_the_same_key(scripted, answer, sent, status, body):
    response = scripted(answer(status, body)).request("POST", "/", json={"item": "tea"})
    assert response.status_code == 201
    assert keys(sent) == keys([response.request]) * 2
    assert [json.loads(request.content) for request in sent] == [{"item": "tea"}] * 2


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (429, envelope("QUOTA_EXCEEDED", False), {"Retry-After": "1"}),
        (429, problem("QUOTA_EXCEEDED", False), {}),
        (409, envelope("IDEMPOTENT_OUTCOME_UNKNOWN", False), {}),
        (409, envelope("IDEMPOTENT_RESULT_UNAVAILABLE", False), {}),
        (500, envelope("INTERNAL_ERROR", False), {}),
        (503, {"detail": "An app's own body"}, {"Idempotent-Replayed": "true"}),
        (409, {"detail": "Taken"}, {}),
        (401, envelope("UNAUTHENTICATED", False), {}),
        (200, envelope("RATE_LIMIT_EXCEEDED", True), {}),
    ],
)
def test_a_final_answer_is_returned_at_once(scripted, answer, sent, status, body, headers):
    response = scripted(answer(status, body, **headers)).request("POST", "/")
    assert (response.status_code, response.json(), len(sent)) == (status, body, 1)


def test_a_compressed_error_is_understood_and_still_readable(scripted, answer, sent):
    body = envelope("DEPENDENCY_UNAVAILABLE", False)
    compressed = answer(503, gzip.compress(json.dumps(body).encode()), Content_Encoding="gzip")
    assert scripted(compressed).request("POST", "/").json() == body
    assert len(sent) == 1


def test_an_error_that_does_not_decompress_is_judged_by_its_status(scripted, answer):
    client = scripted(answer(502, b"not gzip", Content_Encoding="gzip"))
    assert client.request("POST", "/").status_code == 201


@pytest.mark.parametrize(
    ("status", "code"),
    [(401, "UNAUTHENTICATED"), (429, "QUOTA_EXCEEDED"), (400, "IDEMPOTENCY_SCOPE_MISSING")],
)
def test_a_refusal_after_a_lost_response_is_not_taken_for_the_outcome(
    scripted, httpx, answer, sent, status, code
):
    client = scripted(httpx.ReadError("lost"), answer(status, envelope(code, False)))
    with pytest.raises(GaveUp, match="an earlier try may have taken effect") as raised:
        client.request("POST", "/")
    assert keys(sent) == [raised.value.key] * 2
    assert raised.value.response.json()["error"]["code"] == code


def test_a_request_that_is_not_idempotent_is_resent_only_if_it_did_not_run(
    scripted, httpx, answer, sent
):
    client = scripted(httpx.ConnectError("refused"), answer(429), answer(502))
    with pytest.raises(GaveUp, match="try 3 got 502, and it is not safe"):
        client.request("POST", "/", extensions={"idempotent": False})
    assert keys(sent) == [None] * 3


def test_a_redirect_keeps_the_key(scripted, answer, sent):
    client = scripted(answer(307, Location="/moved"), answer(502), follow_redirects=True)
    response = client.request("POST", "/", content=client.body(b"te", b"a"))
    assert response.url.path == "/moved"
    assert keys(sent) == keys([response.request]) * 3
    assert [request.content for request in sent] == [b"tea"] * 3


def test_an_auth_flow_keeps_the_key(scripted, httpx, answer, sent):
    class Refreshing(httpx.Auth):
        def auth_flow(self, request):
            yield request
            request.headers["Authorization"] = "Bearer new"
            yield request

    response = scripted(answer(401), auth=Refreshing()).request("POST", "/")
    assert keys(sent) == keys([response.request]) * 2


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "1"},
        # The server's clock is years from ours.
        {"Retry-After": "Sun, 06 Nov 1994 08:49:38 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"},
    ],
    ids=["seconds", "date"],
)
def test_retry_after_is_waited_out(scripted, answer, headers):
    client, started = scripted(answer(503, **headers)), time.monotonic()
    assert client.request("GET", "/").status_code == 201
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("wait", ["3600", "9" * 5000, "Fri Dec 31 23:59:59 9999"], ids=len)
def test_a_wait_past_the_deadline_is_not_begun(scripted, answer, sent, wait):
    with pytest.raises(GaveUp, match="deadline") as raised:
        scripted(answer(429, Retry_After=wait), deadline=3000).request("POST", "/?token=secret")
    assert keys(sent) == [raised.value.key]
    assert "secret" not in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).key == raised.value.key


@pytest.mark.parametrize("wait", ["soon", "-5", "nan"])
def test_an_unreadable_retry_after_is_ignored(scripted, answer, wait):
    assert scripted(answer(503, Retry_After=wait)).request("GET", "/").status_code == 201


def test_tries_back_off_and_their_timeouts_end_by_the_deadline(scripted, httpx, sent):
    errors = [httpx.ReadError("lost") for _ in range(20)]
    client = scripted(*errors, deadline=0.8, timeout=httpx.Timeout(None, connect=0.01))
    with pytest.raises(GaveUp) as raised:
        client.request("POST", "/")
    assert raised.value.response is None
    assert 2 <= len(sent) <= 4
    first, *_, last = (request.extensions["timeout"] for request in sent)
    assert first["connect"] == 0.01
    assert last["read"] + 0.1 <= first["read"] <= 0.8


def test_a_body_that_trickles_ends_at_the_deadline(httpx):
    def trickle():
        for _ in range(100):
            time.sleep(0.02)
            yield b" "

    response = httpx.Response(200, headers={"Content-Type": "application/json"}, content=trickle())
    transport = RetryTransport(httpx.MockTransport(lambda _: response), deadline=0.1)
    with pytest.raises(GaveUp, match="ReadTimeout"):
        httpx.Client(transport=transport).get("http://shop.test")


def test_a_mistake_that_no_retry_mends_is_raised_as_it_is(scripted, httpx, sent):
    untrusted = httpx.ConnectError("certificate verify failed")
    untrusted.__cause__ = ssl.SSLCertVerificationError()
    client = scripted(untrusted, httpx.UnsupportedProtocol("ftp"))
    for error in (httpx.ConnectError, httpx.UnsupportedProtocol):
        with pytest.raises(error):
            client.request("POST", "/")
    assert len(sent) == 2


@pytest.mark.parametrize("deadline", [0, -1, float("nan"), float("inf"), "30s", None])
def test_a_deadline_must_be_a_number_of_seconds(deadline):
    with pytest.raises(ValueError, match="deadline is"):
        RetryTransport(deadline=deadline)


@pytest.mark.parametrize("header", ["Stripe-Should-Retry", "X-Should-Retry"])
def test_a_service_may_say_in_a_header_whether_to_retry(scripted, answer, sent, header):
    client = scripted(answer(500, **{header: "false"}), answer(409, **{header: "true"}))
    assert [client.request("POST", "/").status_code for _ in range(2)] == [500, 201]
    assert len(sent) == 3 and keys(sent)[1] == keys(sent)[2]
