"""Media types in `Accept` and `Content-Type`."""

from contextlib import suppress
from functools import lru_cache

import mimeparse

JSON = "application/json"
PROBLEM = "application/problem+json"
URLENCODED, MULTIPART = FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")

# Longer media types are cut short, because mimeparse takes quadratic time over many parameters.
_LONGEST_TYPE = 256

_Range = tuple[str, str, dict[str, str]]


@lru_cache(maxsize=256)
def content_type(header: str) -> tuple[str, str]:
    """Return the media type and its charset, in lower case. Both are "" for a malformed header."""
    try:
        kind, subtype, parameters = mimeparse.parse_mime_type(header[:_LONGEST_TYPE].lower())
    except ValueError:
        return "", ""
    return f"{kind}/{subtype}", parameters.get("charset", "")


@lru_cache(maxsize=64)
def is_plain_json(header: bytes) -> bool:
    return content_type(header.decode("latin-1"))[0] == JSON


def is_json(media_type: str) -> bool:
    return media_type == JSON or (
        media_type.startswith("application/") and media_type.endswith("+json")
    )


def accepts(accept: str, offered: tuple[str, ...]) -> bool:
    """Whether an `Accept` header allows any of the offered media types."""
    ranges = _ranges(accept)
    # A client that lists only `application/problem+json` still wants JSON for a success.
    also = (PROBLEM,) if JSON in offered and not _is_listed(JSON, ranges) else ()
    return not ranges or any(_quality(media_type, ranges) for media_type in (*offered, *also))


@lru_cache(maxsize=256)
def prefers_problem(accept: str) -> bool:
    """Whether an `Accept` header asks for errors as RFC 9457 problems, not in the envelope."""
    ranges = _ranges(accept)
    quality = _quality(PROBLEM, ranges)
    return _is_listed(PROBLEM, ranges) and quality > 0 and quality >= _quality(JSON, ranges)


def _is_listed(media_type: str, ranges: list[_Range]) -> bool:
    return any(f"{kind}/{subtype}" == media_type for kind, subtype, _ in ranges)


def _quality(media_type: str, ranges: list[_Range]) -> float:
    return float(mimeparse.quality_parsed(media_type.lower(), ranges))


def _ranges(accept: str) -> list[_Range]:
    """Parse an `Accept` header. Skip malformed items, and every parameter except `q`."""
    ranges = []
    for item in accept.lower().split(",", 64)[:64]:
        with suppress(ValueError):
            kind, subtype, parameters = mimeparse.parse_media_range(item[:_LONGEST_TYPE])
            if kind and subtype:
                ranges.append((kind, subtype, {"q": parameters["q"]}))
    return ranges
