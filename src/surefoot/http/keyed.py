"""From an HTTP request to an attempt at keyed work."""

from typing import TYPE_CHECKING

from starlette.requests import Request

from surefoot.core.errors import ApiError, ConfigurationError
from surefoot.fastapi.routes import ApiPlan, Plan
from surefoot.http.fingerprint import FORM_TYPES, digest_body, fingerprint
from surefoot.idempotency.attempt import Attempt, KeyedRequest, Leased, Transactional
from surefoot.idempotency.keys import ScopedKey, parse_key

if TYPE_CHECKING:
    from surefoot.http.exchange import Exchange


def read_key(exchange: "Exchange", plan: Plan) -> str | None:
    if not plan.is_keyed(exchange.method):
        return None
    if b"idempotency-key" not in exchange.visit.headers:
        if plan.policy.key == "required":
            raise ApiError("IDEMPOTENCY_KEY_REQUIRED")
        return None
    key = parse_key(exchange.visit.header_lines(b"idempotency-key"))
    if exchange.caller is None:
        raise ApiError("IDEMPOTENCY_SCOPE_MISSING")
    return key


async def make_attempt(exchange: "Exchange", plan: ApiPlan, key: str, request: Request) -> Attempt:
    runtime, visit, body = exchange.runtime, exchange.visit, exchange.body
    policy, wiring = plan.policy, plan.wiring
    assert exchange.caller is not None and body is not None
    if len(wiring.sessions) < len(plan.declared_wiring.sessions):
        raise ConfigurationError(
            f"{plan.span} got an Idempotency-Key while its session is overridden, so the key "
            "could not commit with the write. Point Surefoot at the test database instead."
        )
    if body.digest is None:
        if plan.takes != FORM_TYPES:
            # It is about to be held in memory, so it is bounded even where nothing else is.
            body.limit = exchange.site.body_limit(plan)
        body.digest = await digest_body(request, visit, parsed_as_form=plan.takes == FORM_TYPES)
    use_case = policy.use_case or f"{exchange.method} {plan.template}"
    keyed = KeyedRequest(
        ScopedKey(runtime.keyring, exchange.caller, use_case, key, exchange.realm),
        fingerprint(runtime.keyring, request, visit, wiring.fingerprinted_headers, body.digest),
        policy.ttl or runtime.settings.idempotency_ttl,
        bool(policy.rerun_safe),
    )
    unit = exchange.unit(wiring.sessions[0] if wiring.sessions else runtime.lane.is_async)
    return (Transactional if plan.is_transactional else Leased)(runtime, keyed, unit)
