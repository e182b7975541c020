"""What an operator's OpenTelemetry SDK receives. The app under test is `tests/cli/shop.py`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, Sum
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from tests.support.services import free_port, wait_until
from tests.web.shop import needs_fastapis

KEY, USER = "private-key", "private-user"

pytestmark = needs_fastapis("telemetry")


class Collector:
    def __init__(self):
        self._reader, self._spans = InMemoryMetricReader(), InMemorySpanExporter()
        self.meters, self.tracers = MeterProvider([self._reader]), TracerProvider()
        self.tracers.add_span_processor(SimpleSpanProcessor(self._spans))

    def counts(self, kind=Sum):
        data = self._reader.get_metrics_data()
        return {
            (metric.name, *point.attributes.items()): point.value
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if isinstance(metric.data, kind)
            for point in metric.data.data_points
        }

    def spans(self):
        return self._spans.get_finished_spans()

    def span_marks(self):
        spans = self.spans()
        assert spans
        assert "private-" not in "".join(span.to_json() for span in spans)
        return [name for span in spans for name in span.attributes if name.startswith("surefoot.")]


@pytest.fixture
def collector(monkeypatch):
    collector = Collector()
    # The global provider can be set only once in a process, and would outlive the test.
    monkeypatch.setattr(metrics, "get_meter", collector.meters.get_meter)
    return collector


@pytest.fixture
def observed(open_shop, collector, sqlite_url):
    tracing = {"telemetry": {"tracer_provider": collector.tracers}}
    return lambda **settings: open_shop(sqlite_url, app_options=tracing, **settings)


def test_a_first_request_counts_nothing(observed, collector):
    assert observed().post("/v1/orders", KEY, USER).status_code == 201
    assert (collector.counts(), collector.span_marks()) == ({}, [])


def test_replays_and_mismatches_are_counted_by_use_case(observed, collector):
    shop = observed()
    for path in ["/v1/orders"] * 3 + ["/v1/orders?other=1"]:
        shop.post(path, KEY, USER)
    replays, mismatches = "surefoot.idempotency.replays", "surefoot.idempotency.mismatches"
    label = ("use_case", "POST /v1/orders")
    assert collector.counts() == {(replays, label): 2, (mismatches, label): 1}
    assert collector.span_marks() == [replays, replays, mismatches]


def test_a_replay_is_an_ordinary_request_marked_on_the_servers_span(observed, collector):
    shop = observed()
    for _ in range(2):
        shop.post("/v1/orders", KEY, USER)
    spans = collector.spans()
    _first, replay = (span for span in spans if span.kind is SpanKind.SERVER)
    assert [span for span in spans if "surefoot.idempotency.replays" in span.attributes] == [replay]
    assert [span.name for span in spans if span.events or not span.status.is_ok] == []
    assert [span.name for span in spans if "error.type" in span.attributes] == []


def test_in_flight_conflicts_and_unknown_outcomes_are_counted(observed, collector):
    shop = observed()
    shop.fails = asyncio.CancelledError()
    shop.may_finish.clear()
    with ThreadPoolExecutor() as threads:
        threads.submit(shop.post, "/v1/charges", KEY, USER)
        assert shop.entered.wait(60)
        shop.post("/v1/charges", KEY, USER)
        shop.may_finish.set()
    shop.post("/v1/charges", KEY, USER)
    names = ["surefoot.idempotency.in_flight_conflicts", "surefoot.idempotency.unknown_outcomes"]
    assert collector.counts() == {(name, ("use_case", "POST /v1/charges")): 1 for name in names}
    assert collector.span_marks() == names


def test_refusals_are_counted_by_route(observed, collector):
    shop = observed()
    refused = [shop.post("/v1/limited", KEY, USER).status_code for _ in range(4)].count(429)
    name = "surefoot.ratelimit.refusals"
    assert collector.counts()[name, ("route", "/v1/limited")] == refused > 0
    assert collector.span_marks().count(name) == refused


def test_an_outage_is_counted_once(observed, collector):
    shop = observed(rate_limit_store=f"redis://127.0.0.1:{free_port()}")
    assert [shop.post("/v1/orders", key).status_code for key in "abc"] == [201] * 3
    assert collector.counts() == {("surefoot.store.outages", ("store", "counters")): 1}


def test_an_object_store_outage_is_counted(observed, collector, tmp_path):
    shop = observed(object_store=(tmp_path / "objects").as_uri())
    (tmp_path / "objects").rmdir()
    (tmp_path / "objects").write_text("A file stands where the folder was.")
    assert shop.post("/v1/reports", KEY, USER).status_code == 201
    assert collector.counts() == {("surefoot.store.outages", ("store", "objects")): 1}


@pytest.mark.parametrize("status", ["SUCCEEDED", "FAILED"])
def test_operations_are_counted_by_name_and_ending(observed, collector, status):
    shop = observed()
    shop.fails = status == "FAILED"
    assert shop.post("/v1/stocktakes", KEY, USER).status_code == 202
    wait_until(collector.counts, 60, "nothing was counted")
    labels = ("operation", "stocktake"), ("status", status)
    assert collector.counts() == {("surefoot.operations.finished", *labels): 1}
