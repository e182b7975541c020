"""A quoted key is read as a Structured Field parser reads it."""

import http_sf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import ApiError
from surefoot.idempotency.keys import parse_key
from tests.idempotency.conftest import without_pooler
from tests.idempotency.shop import code, replayed

TEXT = st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=12)
VALUES = st.one_of(
    TEXT,
    st.booleans(),
    st.integers(-(10**9), 10**9),
    st.binary(max_size=5),
    st.sampled_from([1.5, http_sf.Token("a/b:c"), http_sf.DisplayString('é;"\\')]),
)
PARAMETERS = st.dictionaries(st.from_regex(r"[a-z*][a-z0-9_.*-]{0,3}", fullmatch=True), VALUES)


@pytest.mark.anyio
@without_pooler
async def test_parameters_are_no_part_of_the_key(shop):
    shop.route()
    assert (await shop.post('"abc";v=1')).status_code == 201
    for same in "abc", '"abc"', '"abc"; v=2;note="a;b, c";flag':
        assert replayed(await shop.post(same))
    for broken in '"abc";', '"abc";V=1', '"abc" ;v=1', '"abc";v=', '"abc";v=1, "def"':
        with pytest.raises(ValueError):
            http_sf.parse(broken.encode(), tltype="item")
        assert code(await shop.post(broken)) == (400, "IDEMPOTENCY_KEY_INVALID")
    assert shop.titles() == ["a"]
    # A bare key is taken as it stands.
    assert not replayed(await shop.post("abc;v=1"))


@given(TEXT, PARAMETERS)
def test_whatever_a_serialiser_writes_is_read_back(key, parameters):
    header = http_sf.ser((key, parameters))
    if key.strip():
        assert parse_key([header]) == key
    else:
        with pytest.raises(ApiError, match="IDEMPOTENCY_KEY_INVALID"):
            parse_key([header])
