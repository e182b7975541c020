"""`Cache-Control` and `Vary`."""

from functools import lru_cache

from surefoot.http.answers import Answer

_VARY = (b"Accept", b"Accept-Encoding", b"Authorization")


def apply_cache_policy(answer: Answer, max_age: float | None) -> None:
    """A response that is left without the header gets `no-store` on its way out."""
    succeeded = answer.status < 300 or answer.status == 304
    if max_age is not None and succeeded and answer.header(b"cache-control") is None:
        answer.headers.append((b"cache-control", b"private, max-age=%d" % max_age))


def never_public(control: bytes) -> bytes:
    directives = [directive.strip() for directive in control.split(b",")]
    kept = [d for d in directives if not d.lower().startswith((b"public", b"s-maxage"))]
    if kept == directives:
        return control
    return b", ".join([b"private", *(d for d in kept if d.lower() != b"private")])


@lru_cache(maxsize=64)
def merge_vary(own: bytes) -> bytes:
    names = {name.lower(): name for name in _VARY}
    for name in filter(None, map(bytes.strip, own.split(b","))):
        names.setdefault(name.lower(), name)
    return b"*" if b"*" in names else b", ".join(names.values())
