"""The requests that are sent, and the answers that they must get."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

BOUNDARY = "b3c1f0a97d2e4856"


@dataclass(frozen=True)
class Workload:
    method: str
    path: str
    status: int = 200
    keys: Literal["none", "fresh", "stored"] = "none"
    body: Callable[[], bytes] = bytes
    content_type: str = "application/json"
    connections: int = 16
    page_size: int = 0
    is_one_caller: bool = False


def _order() -> bytes:
    return json.dumps({"title": "A dozen pencils", "quantity": 12}).encode()


def _json_records(size: int) -> bytes:
    def line(number: int) -> dict[str, object]:
        return {"title": f"Item {number:07}", "quantity": number % 10}

    count = size // len(f"{json.dumps(line(0))}, ")
    return json.dumps({"lines": [line(number) for number in range(count)]}).encode()


def _json_text(size: int) -> bytes:
    return json.dumps({"text": random.Random(0).randbytes(size // 2).hex()}).encode()


def _multipart(size: int) -> bytes:
    disposition = 'Content-Disposition: form-data; name="file"; filename="scan.bin"'
    head, tail = f"--{BOUNDARY}\r\n{disposition}\r\n\r\n", f"\r\n--{BOUNDARY}--\r\n"
    return head.encode() + random.Random(0).randbytes(size - len(head + tail)) + tail.encode()


WRITE = Workload("POST", "/v1/orders", 201, keys="fresh", body=_order)
REPLAY = replace(WRITE, keys="stored")
SYNC_WRITE = replace(WRITE, path="/v1/syncOrders")
USUAL_WRITE = replace(WRITE, path="/v1/usualOrders")
LEASED_WRITE = replace(WRITE, path="/v1/payments")
SLOW_WRITE = replace(WRITE, path="/v1/slowOrders?ms=100", connections=64)
SLOWER_WRITE = replace(WRITE, path="/v1/slowOrders?ms=500")
CHECKOUT = replace(WRITE, path="/v1/checkouts")
GET = Workload("GET", "/v1/profile")
REFUSED = Workload("GET", "/v1/limitedProfile", 429)
PAGE = Workload("GET", "/v1/orders?size=100", page_size=100)

BODY_KINDS = {
    "json": ("/v1/documents", "application/json", _json_records),
    "text": ("/v1/documents", "application/json", _json_text),
    "multipart": ("/v1/uploads", f"multipart/form-data; boundary={BOUNDARY}", _multipart),
    "stream": ("/v1/streams", "application/octet-stream", bytes),
}


def write_with_body(kind: str, size: int) -> Workload:
    """One request at a time, so that latency and peak memory belong to a single body."""
    path, content_type, build = BODY_KINDS[kind]
    body = partial(build, size)
    return replace(WRITE, path=path, content_type=content_type, body=body, connections=1)
