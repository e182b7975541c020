"""OpenTelemetry counters, gauges and spans. No caller or key is ever a label."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# The span of the whole request. The current span may be a narrower one, such as a dependency's.
server_span: ContextVar[trace.Span] = ContextVar("surefoot_server_span")

# The counters. Each must also have a row in docs/reference/telemetry.md, which a test checks.
COUNTERS = {
    "idempotency.replays": "Stored answers sent again.",
    "idempotency.mismatches": "Keys reused for a different request.",
    "idempotency.in_flight_conflicts": "Duplicates that gave up waiting.",
    "idempotency.unknown_outcomes": "Retries refused because the first outcome is unknown.",
    "ratelimit.refusals": "Requests over a limit.",
    "ratelimit.observed": "Requests over a limit that only observes.",
    "store.outages": "Times that the counter or object store stopped answering.",
    "operations.finished": "Operations that reached a final status.",
    "operations.unknown_outcomes": "Operations that were set aside for an operator.",
    "operations.untaken_events": "Operations that ended without taking all of their events.",
}
# Every process reports the whole service's value, so take the maximum and not the sum. The one
# exception is `operations.hung`, for which each process counts its own steps.
GAUGES = {
    "operations.backlog": "Operations that are due and wait for a worker.",
    "operations.backlog_age": "Seconds for which the oldest of them has waited.",
    "operations.unknown": "Operations that wait for an operator.",
    "operations.hung": "Steps in this process that have been running for over 5 minutes.",
    "idempotency.unknown": "Keys whose outcome is unknown.",
}

_propagator = TraceContextTextMapPropagator()


def current_traceparent() -> str | None:
    """Return the current span as a W3C `traceparent`, so that an operation can join its trace."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")


class Telemetry:
    """Reports the counters in `COUNTERS`, the gauges in `GAUGES`, and the spans of operations."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("surefoot")
        meter = metrics.get_meter("surefoot")
        self._counters = {
            name: meter.create_counter(f"surefoot.{name}", description=description)
            for name, description in COUNTERS.items()
        }
        self._gauges = {
            name: meter.create_gauge(f"surefoot.{name}", description=description)
            for name, description in GAUGES.items()
        }

    def span(
        self, name: str, traceparent: str | None = None, **attributes: str | int
    ) -> AbstractContextManager[trace.Span]:
        """Begin a span of an operation, under `traceparent` or else under the current span."""
        return self._tracer.start_as_current_span(
            name,
            _propagator.extract({"traceparent": traceparent}) if traceparent else None,
            attributes={f"surefoot.operation.{key}": value for key, value in attributes.items()},
            # Exceptions are left out of spans, because their text may hold a caller's data.
            record_exception=False,
            set_status_on_exception=False,
        )

    def fail_span(self, code: str) -> None:
        trace.get_current_span().set_status(trace.StatusCode.ERROR, code)

    def measure(self, gauge: str, value: float, **labels: str) -> None:
        self._gauges[gauge].set(value, labels)

    def count(self, event: str, **labels: str) -> None:
        """Add 1 to an event's counter, and note the event on the request's span."""
        self._counters[event].add(1, labels)
        (server_span.get(None) or trace.get_current_span()).set_attribute(f"surefoot.{event}", True)
