"""OpenTelemetry counters and span attributes. No caller or key is ever a label."""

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
}


class Telemetry:
    def __init__(self) -> None:
        meter = metrics.get_meter("surefoot")
        self._counters = {
            event: meter.create_counter(f"surefoot.{event}", description=description)
            for event, description in EVENTS.items()
        }

    def count(self, event: str, **labels: str) -> None:
        self._counters[event].add(1, labels)
        (server_span.get(None) or trace.get_current_span()).set_attribute(f"surefoot.{event}", True)
