"""A service's ways to authenticate, and how a user of theirs becomes a `Caller`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from fastapi import params
from starlette.concurrency import run_in_threadpool

from surefoot.core.caller import Caller
from surefoot.core.errors import ConfigurationError
from surefoot.idempotency.aliases import Authenticator
from surefoot.web import compat

Dependency = Callable[..., Any]
Authenticate = Dependency | Sequence[Dependency] | Mapping[str, Dependency]

_EXAMPLE = "Pass Surefoot(identify=lambda user: Caller(str(user.id)))."


class Authentication:
    def __init__(self, authenticate: Authenticate, identify: Dependency | None) -> None:
        named = _name(authenticate)
        self.dependencies: list[Any] = list(named.values())
        self.ways = [
            Authenticator(name, _function_name(call), isinstance(authenticate, Mapping))
            for name, call in named.items()
        ]
        # By the name of each way, once start-up has read them from the database.
        self.realms: Mapping[str, str] | None = None
        self.identify = identify
        # A dependency that gathers what `identify` asks for besides the user.
        self.extras = identify and _extras_of(identify)

    def realm_of(self, dependency: Any) -> str:
        assert self.realms is not None
        return self.realms[self.ways[self.dependencies.index(dependency)].name]

    async def to_caller(self, user: Any, extras: dict[str, Any]) -> Caller | None:
        caller = user
        if self.identify is not None:
            # With dependencies it may query a database; a plain mapping is not worth a thread.
            if extras and not inspect.iscoroutinefunction(self.identify):
                caller = await run_in_threadpool(self.identify, user, **extras)
            else:
                caller = self.identify(user, **extras)
            if not isinstance(caller, Caller) and inspect.isawaitable(caller):
                caller = await caller
        if caller is None or isinstance(caller, Caller):
            return caller
        giver = "`identify`" if self.identify else "Authentication"
        raise ConfigurationError(
            f"{giver} gave a {type(caller).__name__}, not a Caller. {_EXAMPLE}"
        )


def _name(authenticate: Authenticate) -> dict[str, Dependency]:
    if isinstance(authenticate, Mapping):
        return dict(authenticate)
    listed = [authenticate] if callable(authenticate) else list(dict.fromkeys(authenticate))
    names = [_function_name(call) for call in listed]
    names = [
        f"{getattr(call, '__module__', '')}.{name}" if names.count(name) > 1 else name
        for name, call in zip(names, listed, strict=True)
    ]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigurationError(
            f"Two entries of `authenticate` are called {twice}, so swapping them would swap their "
            "callers' keys. Name each, in the same order: {'customer': ..., 'admin': ...}."
        )
    return dict(zip(names, listed, strict=True))


def _function_name(call: Dependency) -> str:
    return getattr(call, "__name__", type(call).__name__)


def _extras_of(identify: Dependency) -> Dependency | None:
    if isinstance(identify, type) and identify.__module__ == "builtins":
        raise ConfigurationError(f"`identify` must give a Caller. {_EXAMPLE}")
    declared = []
    for parameter in list(compat.get_typed_signature(identify).parameters.values())[1:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if _is_declared(parameter):
            declared.append(parameter)
        elif parameter.default is parameter.empty:
            raise ConfigurationError(
                f"The parameter {parameter.name} of `identify` must say where it comes from, "
                "with Depends(), Header(), Path() or the like."
            )

    async def extras(**solved: Any) -> dict[str, Any]:
        return solved

    return compat.declare(extras, declared) if declared else None


def _is_declared(parameter: inspect.Parameter) -> bool:
    """FastAPI would fill any other from the query, and so let the client pick its own tenant."""
    annotation = getattr(parameter.annotation, "__value__", parameter.annotation)
    markers = (params.Depends, params.Param, params.Body)
    if any(isinstance(each, markers) for each in (parameter.default, *get_args(annotation))):
        return True
    kinds = annotation.__mro__ if isinstance(annotation, type) else ()
    # The request, the response and the like.
    return any(kind.__module__.startswith(("starlette.", "fastapi.")) for kind in kinds)
