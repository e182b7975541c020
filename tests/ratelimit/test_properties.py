"""Whatever the arrival times, and whatever is written to the parsers."""

import itertools
import math
from collections import Counter
from ipaddress import ip_address, ip_network

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot import Limit, policy
from surefoot.core.limits import MONTH, parse_limits
from surefoot.core.quantities import format_duration, parse_duration
from surefoot.core.settings import parse_networks
from surefoot.ratelimit.addresses import find_origin
from tests.ratelimit.conftest import Shop, lifespan
from tests.ratelimit.shop import make_app

# A pause in milliseconds, how many requests then arrive, their cost, and whether a refused one
# waits as told.
arrivals = st.lists(
    st.tuples(
        st.sampled_from([0, 1, 5999, 6000, 59_999, 60_000]) | st.integers(0, 70_000),
        st.integers(1, 4),
        st.sampled_from([1, 1, 2, 3]),
        st.booleans(),
    ),
    min_size=4,
    max_size=12,
)


def busiest(times, window, algorithm):
    if algorithm == "fixed-window":
        return max(Counter(time // window for time in times).values())
    return max(sum(start <= time < start + window for time in times) for start in times)


def test_no_window_admits_more_than_its_limit_and_waiting_is_enough(
    store, algorithm, midnight, patient
):
    app = make_app(**store, rate_limit="3/minute, 7/5m", rate_limit_algorithm=algorithm)
    shop, callers, seen = Shop(app), itertools.count(), Counter()

    shop.add("/priced", policy(cost=lambda request: int(request.query_params["cost"])))

    async def spent(token):
        return {usage.window: usage.used for usage in await shop.surefoot.usage(token)}

    async def play(arrivals):
        token, admitted, shop.clock.skew_ms = f"user{next(callers)}", [], 0
        for pause, count, cost, waits in arrivals:
            shop.clock.skew_ms += pause
            for _ in range(count):
                before = await spent(token)
                answer = await shop.get(f"/priced?cost={cost}", token)
                seen[answer.status_code] += 1
                if answer.status_code == 429:
                    assert await spent(token) == before
                    if not waits:
                        continue
                    shop.wait(answer.headers["retry-after"])
                    answer = await shop.get(f"/priced?cost={cost}", token)
                assert answer.status_code == 200
                admitted += [shop.clock.skew_ms] * cost
        assert busiest(admitted, 60_000, algorithm) <= 3
        assert busiest(admitted, 300_000, algorithm) <= 7

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(lifespan(app)):

        @settings(max_examples=8)
        @given(arrivals)
        def check(arrivals):
            portal.call(play, arrivals)

        check()
    assert seen.keys() == {200, 429}


def text_like(*pieces):
    return st.text(max_size=30) | st.lists(st.sampled_from(pieces), max_size=7).map("".join)


@settings(max_examples=300)
@given(text_like("0", "1", "60", "9" * 16, "٣", "/", " per ", " ", ",", ";", "-", "s", "M", "day"))
def test_any_text_is_a_usable_limit_or_refused_with_advice(text):
    try:
        limits = parse_limits(text)
    except ValueError as error:
        assert "600/minute" in str(error) or "366d" in str(error)
    else:
        assert limits and all(0 <= limit.requests < 10**15 and limit.window > 0 for limit in limits)
        assert parse_limits(limits) == limits


@given(
    st.integers(1, 10**15 - 1),
    st.sampled_from(["/", " / ", " per ", "\tPER "]),
    st.integers(1, 366),
    st.sampled_from([("s", 1), (" Seconds", 1), ("MIN", 60), ("h", 3600), (" days", 86400)]),
)
def test_a_limit_means_what_it_says(requests, per, length, unit):
    limit = Limit(requests, length * unit[1])
    assert parse_limits(f" {requests}{per}{length}{unit[0]}\n") == parse_limits(limit) == (limit,)


@pytest.mark.parametrize("text", ["", "5/0s", "1,000/hour", "5/2 months", "9/500ms", "1/367d"])
def test_a_doubtful_limit_is_refused(text):
    with pytest.raises(ValueError, match=r"600/minute|366d"):
        parse_limits(text)


@pytest.mark.parametrize("text", ["9/month from 17", "9 per Month from the 17th", "9/mo  from 017"])
def test_a_billing_day_follows_a_month(text):
    assert parse_limits(text) == parse_limits(Limit(9, MONTH, 17)) == (Limit(9, MONTH, 17),)


@pytest.mark.parametrize("text", ["9/month from 0", "9/month from 32", "9/day from 3"])
def test_a_billing_day_that_no_month_has_is_refused(text):
    with pytest.raises(ValueError, match="billing day is 1 to 31"):
        parse_limits(text)


@settings(max_examples=300)
@given(text_like("0", "15", "9" * 13, ".", "-", "e9", "nan", "inf", " ", "ms", "s", "H", "d"))
def test_any_text_is_a_finite_duration_or_refused_with_advice(text):
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        assert "30s" in str(error)
    else:
        assert 0 <= seconds < math.inf


@given(st.integers(0, 10**9))
def test_a_duration_reads_back_as_it_was_written(milliseconds):
    seconds = milliseconds / 1000
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=1e-6)


PROXIES = parse_networks("10.0.0.0/8")
forwarded = text_like("1.2.3.4", "10.0.0.2", "::", "ffff:", "[", "]", ":80", "%e", ",", " ", '"')


@settings(max_examples=300)
@given(forwarded, forwarded)
def test_any_peer_and_header_give_an_address(peer, header):
    for each in (peer, "10.0.0.1"):
        network = ip_network(find_origin(each, header, PROXIES, True).address)
        assert network.prefixlen == {4: 32, 6: 64}[network.version]


@settings(max_examples=200)
@given(forwarded, st.ip_addresses(), st.sampled_from(["", ":51234"]))
def test_what_a_client_claims_never_changes_its_address(claim, client, port):
    if (getattr(client, "ipv4_mapped", None) or client) in PROXIES[0]:
        client = ip_address("203.0.113.7")
    direct = find_origin(str(client), None, PROXIES, False).address
    hop = f"[{client}]{port}" if client.version == 6 and port else f"{client}{port}"
    assert find_origin("10.0.0.1", f"{claim}, {hop},10.0.0.2", PROXIES, True).address == direct
    assert find_origin(str(client), claim, PROXIES, True).address == direct
