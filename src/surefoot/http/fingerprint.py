"""A request's fingerprint: what must be equal for a retry to be the same request."""

import hashlib
import math

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from surefoot.core.keyring import Keyring, frame
from surefoot.http import media
from surefoot.http.request import RequestInfo
from surefoot.idempotency.fingerprint import digest_bytes, digest_fields, digest_json, digest_query

URLENCODED, MULTIPART = FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")


def fingerprint(
    keyring: Keyring, request: Request, visit: RequestInfo, headers: list[bytes], body_digest: bytes
) -> bytes:
    scope, query = request.scope, request.scope["query_string"]
    # Two gateways may put one service under different roots.
    path = scope["path"].removeprefix(scope.get("app_root_path", scope.get("root_path", "")))
    sent = [(name.decode(), visit.headers[name]) for name in headers if name in visit.headers]
    return keyring.digest(
        "request",
        scope["method"],
        path,
        digest_query(query) if query else b"",
        digest_fields(sent) if sent else b"",
        body_digest,
    )


async def digest_body(request: Request, visit: RequestInfo, parsed_as_form: bool) -> bytes:
    media_type, _ = media.content_type(visit.header(b"content-type") or "")
    if parsed_as_form and media_type in FORM_TYPES:
        return await _digest_form(await request.form())
    # The request keeps what is read here, so a handler can still read it itself.
    content = await request.body()
    if media_type == URLENCODED:
        return digest_query(content)
    if media_type == MULTIPART:
        parser = MultiPartParser(
            request.headers, request.stream(), max_fields=math.inf, max_part_size=len(content)
        )
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError):
            return digest_bytes(content)
        try:
            return await _digest_form(form)
        finally:
            await form.close()
    return digest_json(content) if media.is_json(media_type) else digest_bytes(content)


async def _digest_form(form: FormData) -> bytes:
    return digest_fields(
        [
            (name, value if isinstance(value, str) else await _digest_upload(value))
            for name, value in form.multi_items()
        ]
    )


async def _digest_upload(upload: UploadFile) -> bytes:
    def read() -> bytes:
        upload.file.seek(0)
        digest: bytes = hashlib.file_digest(upload.file, "sha256").digest()  # type: ignore[call-overload]
        upload.file.seek(0)
        return digest

    # Starlette keeps a small upload in memory, and hashing it costs less than a thread.
    is_small = (upload.size or 0) <= 128 * 1024
    return frame(upload.filename or "", read() if is_small else await run_in_threadpool(read))
