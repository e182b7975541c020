"""Keys and fingerprints as functions. Stored keys depend on every pinned value."""

import json
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import pytest
from fastapi import Header
from hypothesis import given
from hypothesis import strategies as st

from surefoot import ApiError, DerivedKey
from surefoot.core.keyring import frame
from surefoot.idempotency.fingerprint import digest_json, digest_query
from surefoot.idempotency.keys import parse_key
from surefoot.idempotency.result import Result
from tests.idempotency.conftest import anywhere
from tests.support.parts import runtime_of

PINNED = json.loads((Path(__file__).parent / "pinned" / "vectors.json").read_text("utf-8"))

keys = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=255)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)
fields = st.lists(st.tuples(st.text("ab&=é", max_size=2), st.text("ab&=+ é", max_size=2)))


@given(keys.filter(str.strip))
def test_a_quoted_key_is_its_bare_form(key):
    quoted = '"{}"'.format(key.replace("\\", "\\\\").replace('"', '\\"'))
    assert parse_key([quoted]) == key
    if key == key.strip() and not key.startswith('"'):
        assert parse_key([key, quoted]) == key


@given(st.text(max_size=300))
def test_any_header_is_a_printable_key_or_is_refused(value):
    try:
        key = parse_key([value])
    except ApiError as error:
        assert error.code == "IDEMPOTENCY_KEY_INVALID"
    else:
        assert key.isascii() and key.isprintable() and 1 <= len(key) <= 255


@given(documents)
def test_the_spelling_of_json_does_not_count(document):
    other = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert digest_json(json.dumps(document).encode()) == digest_json(other.encode("utf-8-sig"))


@given(st.lists(documents, min_size=2, max_size=8))
def test_different_json_has_different_digests(several):
    texts = {json.dumps(document, sort_keys=True) for document in several}
    assert len({digest_json(text.encode()) for text in texts}) == len(texts)


def test_every_digit_and_type_counts():
    texts = ["0.1", "0.10", "0.10000000000000001", '"0.1"', '[NaN,"0.1"]', "1", "1.0", "true"]
    texts += [str(2**64), str(2**64 + 1), "9" * 5000, "9" * 5001, "[1,2]", "[2,1]", "[" * 10**5]
    assert len({digest_json(text.encode()) for text in texts}) == len(texts)


@given(fields, st.data())
def test_only_the_order_of_one_names_values_counts_in_a_query(pairs, data):
    shuffled = data.draw(st.permutations(pairs))
    same = sorted(pairs, key=lambda p: p[0]) == sorted(shuffled, key=lambda p: p[0])
    digests = {digest_query(urlencode(each).encode()) for each in (pairs, shuffled)}
    assert len(digests) == (1 if same else 2)


@given(st.lists(st.lists(st.text("01:", max_size=3), max_size=3).map(tuple), unique=True))
def test_no_two_sequences_of_parts_frame_alike(sequences):
    assert len({frame(*parts) for parts in sequences}) == len(sequences)


@given(st.binary(), st.lists(st.tuples(st.binary(), st.binary())))
def test_a_result_survives_storage(body, headers):
    assert Result.decode(200, Result(200, body, headers).encode()) == Result(200, body, headers)


async def stored_for(shop, case):
    """The row that a request makes under a known root secret."""

    async def handler(derived: DerivedKey, x_currency: Annotated[str, Header()] = ""):
        return derived

    shop.add(handler, path="/carts/{id}")
    answer = await shop.post(**case["request"])
    (row,) = shop.records()
    return answer, row


@anywhere
@pytest.mark.anyio
@pytest.mark.parametrize("case", PINNED["cases"], ids=lambda case: case["name"])
async def test_the_pinned_recipes_hold(open_shop, case):
    setup = await open_shop()
    await runtime_of(setup.app)
    setup.query(f"UPDATE {{own}}secret SET root = x'{PINNED['root']}'")
    shop = await open_shop()
    answer, row = await stored_for(shop, case)
    assert case["stored"] == {
        "tenant": row.tenant,
        "principal": row.principal,
        "use_case": row.use_case,
        "key_digest": row.key_digest.hex(),
        "request_hash": row.request_hash.hex(),
        "derived_key": answer.json()["data"],
    }
    shop.query(f"UPDATE {{own}}idempotency_keys SET response = x'{case['sealed_response']}'")
    assert (await shop.post(**case["request"])).content == answer.content
