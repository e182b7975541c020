"""A registered function, and the way to start it."""

import inspect
import os
import re
import time
from collections.abc import Callable
from functools import cached_property
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypedDict, get_type_hints

from pydantic import TypeAdapter
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from ulid import ULID

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError
from surefoot.db.scope import SessionScope, scope_of
from surefoot.operations import table as operations
from surefoot.operations.sealing import Seal
from surefoot.operations.states import Accepted, OperationStatus

if TYPE_CHECKING:
    from surefoot.runtime import Runtime
    from surefoot.service import Service

_SUPPLIED = ("session", "context")


class OperationOptions(TypedDict, total=False):
    batch: bool


class Operation:
    """What `Surefoot.operation` turns a function into. `function` is the function itself."""

    def __init__(
        self, service: "Service", name: str, function: Callable[..., Any], is_batch: bool
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.:-]{1,100}", name)):
            raise ConfigurationError(f"An operation needs a name like orders.export, not {name!r}.")
        self.name, self.function, self.is_batch = name, function, is_batch
        self.is_async = inspect.iscoroutinefunction(function)
        self._service = service
        self._parameters = inspect.signature(function).parameters
        inputs = [parameter for parameter in self._parameters if parameter not in _SUPPLIED]
        if len(inputs) > 1 or (is_batch and not inputs):
            raise ConfigurationError(
                f"The operation {name} must take one input, besides `session` and `context`."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"The operation {name} must return its result, not yield.")
        self._input_name = inputs[0] if inputs else None

    async def start(
        self, session: AsyncSession, input: Any = None, *, caller: Caller | None = None
    ) -> Accepted:
        """Enqueue it in the session's transaction, so it exists only if the session's writes do.

        In a request, the session is committed once the handler has succeeded; outside one, now.
        It belongs to the request's caller, unless `caller` names another.
        """
        if not isinstance(session, AsyncSession):
            raise TypeError("This session is blocking; call start_sync().")
        scope = self._scope_of(session.sync_session)
        runtime = await self._service.runtime()
        return await session.run_sync(self._enqueue, scope, runtime, input, caller)

    def start_sync(
        self, session: Session, input: Any = None, *, caller: Caller | None = None
    ) -> Accepted:
        """`start` for a blocking session."""
        if not isinstance(session, Session):
            raise TypeError("This session is async; call `await start()`.")
        scope, service = self._scope_of(session), self._service
        runtime = scope.origin.runtime if scope.origin else service.blocking_runtime()
        return self._enqueue(session, scope, runtime, input, caller)

    def arguments(self, input: Any, **supplied: Any) -> dict[str, Any]:
        wanted = {name: value for name, value in supplied.items() if name in self._parameters}
        return wanted | ({self._input_name: input} if self._input_name else {})

    def decode_input(self, encoded: bytes) -> Any:
        return self._input.validate_json(encoded, by_alias=False, by_name=True)

    def encode_result(self, value: Any) -> Any:
        """Filtered through the declared type, as a response is."""
        result = self._result.validate_python(value, from_attributes=True)
        return self._result.dump_python(result, mode="json", by_alias=True)

    def _enqueue(
        self,
        session: Session,
        scope: SessionScope,
        runtime: "Runtime",
        input: Any,
        caller: Caller | None,
    ) -> Accepted:
        input = self._input.validate_python(input)
        # Not counted up from the last id, as an anonymous operation has no other protection.
        id = str(ULID.from_bytes((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)))
        starter = self._service.operations.starter_of(scope.origin, caller)
        sealed = Seal(runtime.keyring, id).close_input(starter, self._encode_input(input))
        session.flush()
        connection: Any = session.connection()
        owner, items = starter.owner(runtime.keyring), len(input) if self.is_batch else None
        operations.insert(connection, id, self.name, owner, sealed, items)
        connection.has_changes = True
        if scope.origin is None:
            session.commit()
        else:
            scope.commits_on_success = True
            scope.origin.started += (id,)
        url = starter.status_url(id)
        return Accepted(operation_id=id, status_url=url, status=OperationStatus.PENDING)

    def _encode_input(self, input: Any) -> bytes:
        adapter = self._input
        # Unset fields stay unset, unless that would draw a default such as a new id again.
        for exclude_unset in (True, False):
            encoded = adapter.dump_json(
                input, by_alias=False, round_trip=True, exclude_unset=exclude_unset
            )
            if self.decode_input(encoded) == input:
                return encoded
        raise TypeError(
            f"The input of {self.name} changes on its way through JSON. Declare its type, and "
            "use no SecretStr, excluded field or validator that alters a value twice."
        )

    def _scope_of(self, session: Session) -> SessionScope:
        if (scope := scope_of(session)) is None:
            raise ConfigurationError(
                f"Start {self.name} with one of Surefoot's sessions, so that both commit together."
            )
        return scope

    @cached_property
    def _input(self) -> TypeAdapter[Any]:
        declared = self._declared(self._input_name) if self._input_name else None
        whole: Any = GenericAlias(list, declared) if self.is_batch else declared
        return TypeAdapter(whole)

    @cached_property
    def _result(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._declared("return"))

    def _declared(self, name: str) -> Any:
        return get_type_hints(self.function, include_extras=True).get(name, Any)
