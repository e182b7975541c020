"""A registered operation: its options, its function's signature, and how its input is stored."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, TypedDict, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from surefoot.core.errors import ConfigurationError, Failure, Registry
from surefoot.core.items import InvalidItem
from surefoot.core.signatures import is_async
from surefoot.operations import defaults, values
from surefoot.operations.cron import Cron

# The parameters of an operation that the library fills in.
_SUPPLIED = ("session", "context")
# In a batch's stored input, this member of an item holds the error that it was refused with.
_REFUSED = "surefoot:refused"


class OperationOptions(TypedDict, total=False):
    batch: bool
    cancellable: bool
    concurrency: int
    schedule: str
    timezone: str


class UnreadableInput(Exception):
    """The input has a field or a value that this code does not know."""


class Definition:
    """An operation's function and options. A mistake in either raises here, at registration."""

    def __init__(self, name: str, function: Callable[..., Any], options: OperationOptions) -> None:
        for unknown in options.keys() - OperationOptions.__annotations__.keys():
            raise TypeError(f"operation() has no argument named {unknown}.")
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.:-]{1,100}", name)):
            raise ConfigurationError(f"An operation needs a name like orders.export, not {name!r}.")
        self.name = name
        self.function = function
        self.is_batch = options.get("batch", False)
        self.is_cancellable = options.get("cancellable", True)
        self.concurrency = limit = options.get("concurrency")
        self.is_async = is_async(function)
        parameters = inspect.signature(function).parameters
        self.takes_session = "session" in parameters
        self.takes_context = "context" in parameters
        self.may_have_steps = self.takes_context and not (self.takes_session or self.is_batch)
        inputs = [parameter for parameter in parameters if parameter not in _SUPPLIED]
        if len(inputs) > 1 or (self.is_batch and not inputs):
            raise ConfigurationError(
                f"The operation {name} must take one input, besides `session` and `context`."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"The operation {name} must return its result, not yield.")
        if limit is not None and not (type(limit) is int and limit > 0):
            raise ConfigurationError(f"The concurrency of {name} must be 1 or more, not {limit!r}.")
        self._input_name = inputs[0] if inputs else None
        self.takes_input = bool(inputs)
        self.cron: Cron | None = None
        self.cron = self._read_schedule(options)

    def bind(self, input: Any, session: Any, context: Any) -> Callable[[], Any]:
        arguments = {self._input_name: input} if self._input_name else {}
        arguments |= {"session": session} if self.takes_session else {}
        arguments |= {"context": context} if self.takes_context else {}
        return partial(self.function, **arguments)

    def encode_input(self, input: Any, errors: Registry) -> tuple[bytes, int | None]:
        """Validate the input, and return it as stored, with the number of a batch's items."""
        if self.cron and isinstance(input, datetime) and input.tzinfo:
            input = input.astimezone(UTC)
        if not self.is_batch:
            return self._encode(input), None
        items = [
            to_json({_REFUSED: errors.resolve(item.take())})
            if isinstance(item, InvalidItem)
            else self._encode(item)
            for item in _items.validate_python(input)
        ]
        return b"[%b]" % b",".join(items), len(items)

    def decode_input(self, encoded: bytes) -> Any:
        """Return the stored input. A batch has a list, with a `Failure` for each invalid item."""
        if not self.is_batch:
            input = self._decode_input(encoded)
            if self.cron and isinstance(input, datetime) and input.tzinfo:
                return input.astimezone(self.cron.zone)
            return input
        return [
            Failure(**item[_REFUSED])
            if isinstance(item, dict) and _REFUSED in item
            else self._decode_input(to_json(item))
            for item in from_json(encoded)
        ]

    def encode_result(self, value: Any) -> Any:
        """Return the result as JSON values, filtered through its declared type as a response is."""
        result = self._result.validator.validate_python(value, from_attributes=True)
        return self._result.serializer.to_python(result, mode="json", by_alias=True)

    @cached_property
    def result_type(self) -> Any:
        return get_type_hints(self.function).get("return", Any)

    def _read_schedule(self, options: OperationOptions) -> Cron | None:
        if "schedule" not in options:
            if "timezone" in options:
                raise ConfigurationError(
                    f"The operation {self.name} has a timezone, but no schedule."
                )
            return None
        cron = Cron(self.name, options["schedule"], options.get("timezone", "UTC"))
        try:
            # The function's annotations may name a type that its module has yet to define.
            with suppress(NameError):
                self.encode_input(datetime.now(UTC) if self.takes_input else None, Registry())
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"The operation {self.name} has a schedule, so it cannot be a batch. Its input, "
                "if it takes one, is the time that is due. Annotate that parameter `datetime`."
            ) from None
        return cron

    def _encode(self, input: Any) -> bytes:
        input = self._input.validator.validate_python(input)
        if self._has_factories and defaults.has_generated(input):
            generated = defaults.mark_as_set(marked := deepcopy(input))
            encoded = self._dump(marked, exclude_unset=True)
            with suppress(ValidationError):
                if self._survives_json(input, encoded):
                    return defaults.wrap(encoded, generated)
        # Unset fields stay unset, unless that would give them another value.
        for exclude_unset in (True, False):
            encoded = self._dump(input, exclude_unset=exclude_unset)
            if self._survives_json(input, encoded):
                return defaults.wrap(encoded, [])
        raise TypeError(
            f"The input of {self.name} changes on its way through JSON. Declare its type, and "
            "use no SecretStr, excluded field or validator that alters a value twice."
        )

    def _survives_json(self, input: Any, encoded: bytes) -> bool:
        decoded = self._decode(encoded)
        values.refuse_lost_zones(input, encoded, decoded, f"The input of {self.name}")
        return bool(decoded == input)

    def _decode_input(self, encoded: bytes) -> Any:
        encoded, generated = defaults.unwrap(encoded)
        input = self._decode_checked(encoded)
        if generated:
            defaults.mark_as_unset(input, generated)
        return input

    def _decode_checked(self, encoded: bytes) -> Any:
        """Decode an input, or raise if this code would refuse it or drop one of its fields."""
        try:
            input = self._decode(encoded)
        except ValidationError as error:
            path = ".".join(map(str, error.errors()[0]["loc"])) or "its input"
            raise UnreadableInput(f"{path} is not valid") from None
        again = self._dump(input, exclude_unset=True)
        if again != encoded and not _is_within(from_json(encoded), from_json(self._dump(input))):
            raise UnreadableInput("its input has a field that is not known")
        return input

    def _decode(self, encoded: bytes) -> Any:
        return self._input.validator.validate_json(encoded, by_alias=False, by_name=True)

    def _dump(self, input: Any, *, exclude_unset: bool = False) -> bytes:
        options: dict[str, Any] = {"round_trip": True, "exclude_unset": exclude_unset}
        return self._input.serializer.to_json(input, by_alias=False, **options)

    @cached_property
    def _input(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._declared(self._input_name) if self._input_name else None)

    @cached_property
    def _has_factories(self) -> bool:
        return "default_factory" in repr(self._input.core_schema)

    @cached_property
    def _result(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._declared("return"))

    def _declared(self, name: str) -> Any:
        return get_type_hints(self.function, include_extras=True).get(name, Any)


_items = TypeAdapter(list[Any])


def input_as_json(encoded: bytes, *, is_batch: bool) -> Any:
    """Return a stored input as JSON values, for a reader who lacks its type."""
    parts = map(to_json, from_json(encoded)) if is_batch else [encoded]
    inputs = [from_json(defaults.unwrap(part)[0]) for part in parts]
    return inputs if is_batch else inputs[0]


def _is_within(stored: Any, read: Any) -> bool:
    """Whether every member of the stored JSON is still there once it has been read."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return all(name in read and _is_within(stored[name], read[name]) for name in stored)
    if isinstance(stored, list) and isinstance(read, list):
        return all(map(_is_within, stored, read))
    return True
