"""The `Cache-Control` and `Vary` headers of a response."""

import re
from functools import lru_cache

from surefoot.rest.answers import Answer
from surefoot.web.routes import Credential

# Each of these headers makes a proxy or a CDN store a response whatever its Cache-Control says.
FOR_SHARED_CACHES = frozenset(
    b"""cdn-cache-control cloudflare-cdn-cache-control netlify-cdn-cache-control edge-control
    vercel-cdn-cache-control surrogate-control x-accel-expires""".split()
)

_VARY = (b"Accept", b"Accept-Encoding", b"Authorization")
_DIRECTIVE = re.compile(rb'(?:[^\s,"]|"[^"]*"| (?=[ =])|(?<==) )+')


def apply_cache_policy(answer: Answer, max_age: float | None) -> None:
    """Apply `policy(cache=...)` to a success that has no Cache-Control of its own.

    `headers.py` later gives `no-store` to any response that still has none.
    """
    succeeded = answer.status < 300 or answer.status == 304
    if max_age is not None and succeeded and answer.header(b"cache-control") is None:
        answer.headers.append((b"cache-control", b"private, max-age=%d" % max_age))


def make_private(control: bytes) -> bytes:
    """Rewrite a Cache-Control value so that no shared cache stores the response.

    `private="name"` is replaced too, since it lets a shared cache keep all but the named header.
    """
    directives = _DIRECTIVE.findall(control)
    kept = [d for d in directives if not d.lower().startswith((b"public", b"s-maxage", b"private"))]
    if kept == directives and b"no-store" in map(bytes.lower, kept):
        return control
    return b", ".join([b"private", *kept])


@lru_cache(maxsize=256)
def merge_vary(own: bytes, credentials: tuple[Credential, ...]) -> bytes:
    """Return the Vary value: the usual headers, the route's credentials and the app's own."""
    in_headers = [
        name.encode() if place == "header" else b"Cookie"
        for place, name in credentials
        if place != "query"
    ]
    names: dict[bytes, bytes] = {}
    for name in filter(None, map(bytes.strip, (*_VARY, *in_headers, *own.split(b",")))):
        names.setdefault(name.lower(), name)
    return b"*" if b"*" in names else b", ".join(names.values())
