"""Running a plain function once per key, for queue consumers and webhooks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NotRequired, Required, TypedDict

from pydantic_core import to_json

from surefoot.core.blocking import call_app, is_blocking
from surefoot.core.caller import Caller, realm_of
from surefoot.core.endings import Ending
from surefoot.core.errors import ApiError, ConfigurationError, Registry
from surefoot.core.keyring import Keyring
from surefoot.core.quantities import Duration
from surefoot.core.settings import Settings, parse_ttl
from surefoot.core.signatures import shape_of
from surefoot.core.values import holds_secret, may_mask_secrets, secrets_in
from surefoot.db.commits import HookHolder, hook_in_context
from surefoot.db.faults import explain
from surefoot.db.pools import Pools
from surefoot.db.scope import SessionScope, open_scopes, refuse_lost_changes
from surefoot.idempotency.attempt import Attempt, CommitRefuser
from surefoot.idempotency.decision import KeyedRequest, Rerun, ending_of
from surefoot.idempotency.fingerprint import digest_json
from surefoot.idempotency.keys import ScopedKey, as_caller, check_key, check_use_case
from surefoot.idempotency.result import Result
from surefoot.idempotency.store import KeyStore

# A stored result has its fields' aliases. One that has their names instead starts with a space.
_BY_NAME = b" "


class Terms(TypedDict):
    """The keyword arguments of `run_once` and `run_once_sync`."""

    principal: Required[Caller | str]
    use_case: Required[str]
    key: Required[str]
    payload: Required[Any]
    ttl: NotRequired[Duration]
    outside_effects: NotRequired[bool]
    rerun_safe: NotRequired[bool]
    commit_on_success: NotRequired[bool]


class KeyedCall:
    """One call of `run_once` or `run_once_sync`."""

    def __init__(self, function: Callable[..., Any], terms: Terms, errors: Registry) -> None:
        for unknown in terms.keys() - Terms.__annotations__.keys():
            raise TypeError(f"run_once() has no argument named {unknown}.")
        if "payload" not in terms:
            raise TypeError("run_once() needs a payload; pass None if there is none.")
        self._caller = as_caller(terms.get("principal"))
        self._use_case = check_use_case(terms.get("use_case"))
        self._key = check_key(terms.get("key", ""))
        self._function = function
        self._terms = terms
        self._errors = errors
        self._wants, _, self._returns = shape_of(function)

    async def run(self, store: KeyStore, pools: Pools, keyring: Keyring, settings: Settings) -> Any:
        request = self._request(keyring, settings)
        scope = pools.open_scope(not is_blocking()) if "session" in self._wants else None
        outer, holder = hook_in_context(), HookHolder()
        attempt = Attempt(store, request, outer if isinstance(outer, Attempt) else None)
        try:
            with _as_api_errors():
                result = await attempt.begin()
            if result is None:
                holder.hook = attempt
                with holder:
                    result = await self._work(attempt, scope)
        finally:
            attempt.close()
            if scope is not None:
                await scope.close()
        return self._value(result)

    def _request(self, keyring: Keyring, settings: Settings) -> KeyedRequest:
        terms, payload = self._terms, self._terms["payload"]
        try:
            ttl = parse_ttl(terms["ttl"]) if "ttl" in terms else settings.idempotency_ttl
        except ValueError as error:
            raise ConfigurationError(f"The ttl of {self._use_case} is wrong; {error}.") from None
        settings.check_ttl(ttl, f"The ttl of {self._use_case}")
        encoded = payload if isinstance(payload, bytes) else to_json(payload)
        content = digest_json(encoded)
        secrets = sorted(secrets_in(payload)) if may_mask_secrets(encoded) else ()
        # Stored keys have no realm in their scope, so the realm goes into the fingerprint. Admin 7
        # then gets a mismatch for customer 7's key, and never that customer's result.
        fingerprint = keyring.digest("call", content, realm_of(self._caller), *secrets)
        takes_session, outside_effects = "session" in self._wants, terms.get("outside_effects")
        # A queue redelivers on purpose, so a function that takes a session is assumed to be safe to
        # run again, unless it declares outside effects.
        rerun_safe = terms.get("rerun_safe", takes_session and not outside_effects)
        return KeyedRequest(
            ScopedKey(keyring, self._caller, self._use_case, self._key),
            # The second hash matches the keys that storage versions 1 and 2 hold.
            hashes=(fingerprint, keyring.digest("payload", content)),
            ttl=ttl,
            rerun=Rerun.of(takes_session, outside_effects, rerun_safe),
        )

    async def _work(self, attempt: Attempt, scope: SessionScope | None) -> Result:
        """Run the function, commit if asked to, and store its result or its failure."""
        extras: dict[str, Any] = {}
        if scope is not None:
            scope.caller, scope.hook = attempt.request.key.scope.principal, attempt
            scope.is_managed = scope.guards_changes = scope.limits_idling = True
            scope.commits_on_success = self._terms.get("commit_on_success", False)
            extras["session"] = scope.session
        if "derived_key" in self._wants:
            extras["derived_key"] = attempt.request.key.derived()
        try:
            result = await self._call(attempt, extras, scope)
            if scope is not None:
                with _as_api_errors():
                    await refuse_lost_changes(scope)
                    if scope.commits_on_success:
                        await attempt.commit(scope, result)
                    await scope.release()
        except BaseException as error:
            if scope is not None:
                await scope.release(drop_pending=True)
                scope.hook = CommitRefuser()
            if not isinstance(error, Exception) or not (winner := await self._fail(attempt, error)):
                raise
            return winner
        with _as_api_errors():
            return await attempt.finish(Ending.SUCCESS, result) or result

    async def _fail(self, attempt: Attempt, error: Exception) -> Result | None:
        """Finish the attempt as a failure. Returns another attempt's result if that has the key."""
        failure = self._errors.resolve(explain(error) or ApiError("INTERNAL_ERROR"))
        ending = ending_of(failure.status, error, bool(self._terms.get("outside_effects")))
        with _as_api_errors():
            return await attempt.finish(ending, Result(failure.status, failure=failure.final()))

    async def _call(
        self, attempt: Attempt, extras: dict[str, Any], own: SessionScope | None
    ) -> Result:
        enclosing = {scope: scope.change_mark for scope in open_scopes() if scope is not own}
        if is_blocking():
            value = call_app(self._function, self._terms["payload"], **extras)
        elif inspect.isawaitable(called := self._function(self._terms["payload"], **extras)):
            value = await called
        else:
            raise TypeError("This function is not async; use `surefoot.run_once_sync(...)`.")
        touched = [scope for scope, mark in enclosing.items() if scope.change_mark != mark]
        # Refuse to store a success while the function's rows are in a transaction that may never
        # commit.
        if any([await each.has_changes() for each in touched]) or await attempt.leaves_changes(own):
            raise RuntimeError(
                "The function of run_once left changes uncommitted on its caller's session. "
                "Give it a `session` parameter of its own.",
            )
        result = Result(200, self._encode(value))
        self._value(result)
        return result

    def _encode(self, value: Any) -> bytes:
        dump = partial(self._returns.dump_json, round_trip=True)
        by_alias = dump(value, by_alias=True)
        if may_mask_secrets(by_alias) and holds_secret(value):
            raise TypeError(
                "The result of run_once holds a SecretStr, which JSON would turn into asterisks. "
                "Return a str; results are stored encrypted."
            )
        if (by_name := dump(value, by_alias=False)) == by_alias or self._reads_back(by_alias):
            return by_alias
        # A model cannot read a `serialization_alias` back, and then needs its fields' names. An
        # iterator gives its items only once, so of that only the first dump is whole.
        is_repeatable = dump(value, by_alias=True) == by_alias
        by_name = _BY_NAME + by_name
        return by_name if is_repeatable and self._reads_back(by_name) else by_alias

    def _reads_back(self, encoded: bytes) -> bool:
        """Whether decoding loses nothing. The app's validators may raise any exception here."""
        with suppress(Exception):
            value, by_alias = self._decode(encoded), not encoded.startswith(_BY_NAME)
            again = self._returns.dump_json(value, by_alias=by_alias, round_trip=True)
            return again == encoded.removeprefix(_BY_NAME)
        return False

    def _decode(self, encoded: bytes) -> Any:
        if encoded.startswith(_BY_NAME):
            return self._returns.validate_json(encoded, by_alias=False, by_name=True)
        return self._returns.validate_json(encoded)

    def _value(self, result: Result) -> Any:
        """Decode the result or raise its failure, in the same way for a first call and a replay."""
        if result.failure is not None:
            raise result.failure.as_error()
        return self._decode(result.body or b"null")


@contextmanager
def _as_api_errors() -> Iterator[None]:
    """Raise a known database error as the matching `ApiError`."""
    try:
        yield
    except Exception as error:
        explained = explain(error)
        if explained is None or explained is error:
            raise
        raise explained from error
