"""`Cache-Control` and `Vary`."""

from functools import lru_cache

from surefoot.web.answers import Answer

_VARY = (b"Accept", b"Accept-Encoding", b"Authorization")


def apply_cache_policy(answer: Answer, max_age: float | None, authenticated: bool) -> None:
    """A response that is left without the header gets `no-store` on its way out."""
    if answer.header(b"cache-control") is None:
        if max_age is not None and (answer.status < 300 or answer.status == 304):
            answer.headers.append((b"cache-control", b"private, max-age=%d" % max_age))
    elif authenticated:
        own = b",".join(value for name, value in answer.headers if name == b"cache-control")
        answer.headers = [*answer.without(b"cache-control"), (b"cache-control", _private(own))]


def _private(control: bytes) -> bytes:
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
