"""OpenTelemetry counters, gauges and span attributes. No caller or key is ever a label."""

from contextvars import ContextVar

from opentelemetry import metrics, trace

# The request's own span, where a dependency's may be the current one.
server_span: ContextVar[trace.Span] = ContextVar("surefoot_server_span")

EVENTS = {
    "idempotency.replays": "Stored answers sent again.",
    "idempotency.mismatches": "Keys reused for a different request.",
    "idempotency.in_flight_conflicts": "Duplicates that gave up waiting.",
    "idempotency.unknown_outcomes": "Retries refused because the first outcome is unknown.",
    "ratelimit.refusals": "Requests over a limit.",
    "ratelimit.observed": "Requests over a limit that only observes.",
    "store.outages": "Times that the counter or object store stopped answering.",
    "operations.finished": "Operations that reached a final status.",
    "operations.unknown_outcomes": "Operations that were set aside for an operator.",
}
# Every process reports the whole service's value, so take the maximum and not the sum.
GAUGES = {
    "operations.backlog": "Operations that are due and wait for a worker.",
    "operations.backlog_age": "Seconds for which the oldest of them has waited.",
    "operations.unknown": "Operations that wait for an operator.",
    "idempotency.unknown": "Keys whose outcome is unknown.",
}


class Telemetry:
    def __init__(self) -> None:
        meter = metrics.get_meter("surefoot")
        self._counters = {
            event: meter.create_counter(f"surefoot.{event}", description=description)
            for event, description in EVENTS.items()
        }
        self._gauges = {
            name: meter.create_gauge(f"surefoot.{name}", description=description)
            for name, description in GAUGES.items()
        }

    def measure(self, gauge: str, value: float, **labels: str) -> None:
        self._gauges[gauge].set(value, labels)

    def count(self, event: str, **labels: str) -> None:
        self._counters[event].add(1, labels)
        (server_span.get(None) or trace.get_current_span()).set_attribute(f"surefoot.{event}", True)
