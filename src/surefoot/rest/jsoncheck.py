"""Refusing request bodies that Python's JSON parser accepts, but that a service should not."""

import re

from surefoot.core.errors import ApiError

MAX_DEPTH = 128

# Every byte except quotes, brackets, and the first letters of NaN and Infinity.
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}NI'))
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
# Matches an escaped surrogate pair, or captures a surrogate that is not part of a pair.
_SURROGATE = re.compile(rb"\\u[dD](?:[89abAB]..\\u[dD][c-fC-F]|([89a-fA-F]))")


def check_json(body: bytes) -> None:
    """Raise MALFORMED_REQUEST for other encodings, lone surrogates, NaN and very deep nesting.

    It scans the bytes without parsing them, in time that is linear in their number.
    """
    # JSON in UTF-8 never holds a raw NUL, and JSON in UTF-16 or UTF-32 always does.
    if b"\0" in body or not (body.isascii() or _is_utf8(body)):
        raise _malformed("JSON must be UTF-8.")
    if b"\\" in body:
        # Blank out escaped backslashes and quotes, so that each remaining quote delimits a string.
        body = body.replace(b"\\\\", b"..")
        if any(match[1] for match in _SURROGATE.finditer(body)):
            raise _malformed("A string holds half of a surrogate pair.")
        body = body.replace(b'\\"', b"..")
    # Drop the strings and the values, which leaves only brackets and any bare N or I.
    structure = body.translate(_AS_ARRAYS, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    if b'"' in structure:
        structure = b"".join(structure.split(b'"')[::2])
    if b"N" in structure or b"I" in structure:
        raise _malformed("The body is not valid JSON. NaN and Infinity are not allowed.")
    if len(structure) <= MAX_DEPTH:
        return
    too_deep = b"[" * (MAX_DEPTH + 1) in structure
    for _ in range(0 if too_deep else MAX_DEPTH):
        # Each pass removes the innermost level of brackets.
        before, structure = len(structure), structure.replace(b"[]", b"")
        if not structure:
            return
        if len(structure) == before:
            raise _malformed("The body is not valid JSON.")
    raise _malformed(f"JSON may nest at most {MAX_DEPTH} deep.")


def _is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeDecodeError:
        return False
    return True


def _malformed(message: str) -> ApiError:
    return ApiError("MALFORMED_REQUEST", message)
