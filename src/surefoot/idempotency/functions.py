"""Running a plain function once per key, for queue consumers and webhooks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NotRequired, Required, TypedDict, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter
from pydantic_core import to_json

from surefoot.core.caller import Caller
from surefoot.core.errors import ApiError, ConfigurationError, Outage
from surefoot.core.quantities import Duration
from surefoot.core.settings import parse_ttl
from surefoot.db.commits import listen_for_commits
from surefoot.db.faults import explain
from surefoot.db.unit import Unit
from surefoot.idempotency.attempt import Attempt, Ending, KeyedRequest, Leased, Transactional
from surefoot.idempotency.fingerprint import digest_json
from surefoot.idempotency.keys import ScopedKey, as_caller, check_key, check_use_case
from surefoot.idempotency.result import Result

if TYPE_CHECKING:
    from surefoot.service import Service


class Terms(TypedDict):
    principal: Required[Caller | str]
    use_case: Required[str]
    key: Required[str]
    payload: Required[Any]
    ttl: NotRequired[Duration]
    outside_effects: NotRequired[bool]
    rerun_safe: NotRequired[bool]


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


_Shape = tuple[frozenset[str], TypeAdapter[Any]]
# Weak, as a function made for one call may hold that call's message.
_shapes: WeakKeyDictionary[Callable[..., Any], _Shape] = WeakKeyDictionary()


def _shape_of(function: Callable[..., Any]) -> _Shape:
    """The names of its parameters, and the type of its result."""
    is_plain = inspect.isfunction(function)
    if is_plain and (known := _shapes.get(function)):
        return known
    signature = inspect.signature(function)
    returns = signature.return_annotation
    if isinstance(returns, str):
        returns = _evaluate(returns, function)
    shape = (
        frozenset(signature.parameters),
        _adapter(Any if returns is signature.empty else returns),
    )
    if is_plain:
        _shapes[function] = shape
    return shape


class KeyedCall:
    """The steps around one call. The async and the blocking entry points differ only in how
    they reach them: `begin`, then, unless that gave a result, `invoke` and `finish`.
    """

    _attempt: Attempt
    # Whether there is anything for `close` to do.
    is_open = False

    def __init__(self, service: "Service", function: Callable[..., Any], terms: Terms) -> None:
        for unknown in terms.keys() - Terms.__annotations__.keys():
            raise TypeError(f"run_once() has no argument named {unknown}.")
        if "payload" not in terms:
            raise TypeError("run_once() needs a payload; pass None if there is none.")
        self._caller = as_caller(terms.get("principal"))
        self._use_case = check_use_case(terms.get("use_case"))
        self._key = check_key(terms.get("key", ""))
        self._service, self._function, self._terms = service, function, terms
        self._wants, self._returns = _shape_of(function)

    async def begin(self, is_async: bool) -> Result | None:
        runtime = await self._service.runtime()
        terms, payload = self._terms, self._terms["payload"]
        try:
            ttl = parse_ttl(terms["ttl"]) if "ttl" in terms else runtime.settings.idempotency_ttl
        except ValueError as error:
            raise ConfigurationError(f"The ttl of {self._use_case} is wrong; {error}.") from None
        runtime.settings.check_ttl(ttl, f"The ttl of {self._use_case}")
        key = ScopedKey(runtime.keyring, self._caller, self._use_case, self._key)
        content = digest_json(payload if isinstance(payload, bytes) else to_json(payload))
        request_hash = runtime.keyring.digest("payload", content)
        request = KeyedRequest(key, request_hash, ttl, terms.get("rerun_safe", False))
        has_session = "session" in self._wants
        self._runtime = runtime
        self._unit = unit = Unit(runtime.session_lane(is_async) if has_session else runtime.lane)
        transactional = has_session and not terms.get("outside_effects")
        self._attempt = (Transactional if transactional else Leased)(runtime, request, unit)
        self.is_open, self._is_async, runs = True, is_async, False
        try:
            with _explained():
                stored = await self._attempt.begin()
            if stored is None and has_session:
                unit.hand_to_handler(eager=transactional)
                try:
                    await unit.reserve()
                except Outage:
                    await self._attempt.withdraw()
                    raise
            runs = stored is None
            return stored
        finally:
            if not runs:
                await self.close()

    def invoke(self) -> Any:
        extras: dict[str, Any] = {}
        if "session" in self._wants:
            extras["session"] = self._unit.session
        if "derived_key" in self._wants:
            extras["derived_key"] = self._attempt.request.key.derived()
        if isinstance(self._attempt, Leased):
            listen_for_commits()
            self._attempt.witness.watch()
        value = self._function(self._terms["payload"], **extras)
        if self._is_async and not inspect.isawaitable(value):
            raise TypeError("This function is not async; use `surefoot.run_once_sync(...)`.")
        return value

    async def finish(self, value: Any, error: Exception | None) -> Result:
        try:
            return await (self._succeed(value) if error is None else self._fail(error))
        finally:
            await self.close()

    async def _succeed(self, value: Any) -> Result:
        try:
            result = Result(200, self._returns.dump_json(value, by_alias=True, round_trip=True))
            self.value(result)
            await self._unit.settle_changes(self._service.commit_on_success)
        except Exception as error:
            return await self._fail(error)
        with _explained():
            return await self._attempt.finish(Ending.SUCCESS, result) or result

    async def _fail(self, error: Exception) -> Result:
        """Record the failure and raise it, unless another attempt's result stands."""
        failure = self._runtime.errors.resolve(explain(error) or ApiError("INTERNAL_ERROR"))
        on_purpose = isinstance(error, ApiError) and not isinstance(error, Outage)
        stored = Result(failure.status, failure=failure.final())
        ending = Ending.of(failure.status, on_purpose, self._terms.get("outside_effects", False))
        with _explained():
            winner = await self._attempt.finish(ending, stored)
        if winner is None:
            raise error
        return winner

    async def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        try:
            await self._unit.close()
        finally:
            self._attempt.close()

    def value(self, result: Result) -> Any:
        """The first call's result takes the same way through JSON as a replay's."""
        if result.failure is not None:
            raise result.failure.as_error()
        return self._returns.validate_json(result.body or b"null")


def _evaluate(annotation: str, function: Any) -> Any:
    """This one alone: the others may name types that are imported only for type checking."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    names = getattr(function, "__globals__", None) or vars(inspect.getmodule(function))
    holder = SimpleNamespace(__annotations__={"return": annotation})
    return get_type_hints(holder, names, include_extras=True)["return"]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = explain(error)
        if explained is None or explained is error:
            raise
        raise explained from error
