"""`digest_body`, which fingerprints a keyed request's body and leaves it readable for the app."""

import hashlib
import math
from collections.abc import AsyncGenerator
from importlib.metadata import distributions

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from surefoot.core.keyring import frame
from surefoot.idempotency.fingerprint import digest_bytes, digest_fields, digest_json, digest_query
from surefoot.rest import media
from surefoot.web.exchange import exchange_of

# Starlette parses forms only with this package. In an app without it, a form is just bytes.
_CAN_PARSE_FORMS = any(True for _ in distributions(name="python-multipart"))


async def digest_body(request: Request) -> bytes:
    """Return a digest that is equal for two bodies with the same meaning."""
    exchange = exchange_of(request.scope)
    route, body = exchange.request.route, exchange.body
    assert route is not None and body is not None
    media_type, _ = media.content_type(exchange.request.header(b"content-type") or "")
    if route.takes == media.FORM_TYPES and media_type in media.FORM_TYPES:
        return await _digest_form(await request.form())
    # The whole body is about to be read, so the size limit applies even in protection-only mode.
    body.limit = exchange.table.body_limit(route, exchange.runtime.settings.max_body_size)
    if media_type == media.URLENCODED:
        return digest_query(await request.body())
    if media.is_json(media_type):
        return digest_json(await request.body())
    if body.is_untouched:
        # The handler may stream a large body, so it goes to a temporary file and not into memory.
        as_bytes, chunks = b"bytes" + await body.spool(), body.spooled()
    else:
        as_bytes, chunks = digest_bytes(await request.body()), request.stream()
    try:
        is_form = media_type == media.MULTIPART and _CAN_PARSE_FORMS
        return (is_form and await _digest_multipart(request, chunks, body.size)) or as_bytes
    finally:
        body.rewind()


async def _digest_multipart(
    request: Request, chunks: AsyncGenerator[bytes, None], size: int
) -> bytes | None:
    """Digest a form by its fields, as a retry has a new boundary. None if it cannot be parsed."""
    parser = MultiPartParser(request.headers, chunks, max_fields=math.inf)
    # Starlette takes this as an argument only from 0.44.
    parser.max_part_size = size
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError):
        return None
    try:
        return await _digest_form(form)
    finally:
        await form.close()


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
