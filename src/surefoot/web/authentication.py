"""A service's `authenticate` dependencies, and how the user they return becomes a `Caller`."""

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
    """The `authenticate` and `identify` arguments of one `Surefoot`, checked and named."""

    def __init__(self, authenticate: Authenticate, identify: Dependency | None) -> None:
        named = _by_name(authenticate)
        self.dependencies: list[Any] = list(named.values())
        self.authenticators = [
            Authenticator(name, _function_name(call), isinstance(authenticate, Mapping))
            for name, call in named.items()
        ]
        # The realm of each authenticator, by name. None until start-up has read the realms from the
        # database. A realm keeps two authenticators' callers apart: customer 7 is not admin 7.
        self.realms: Mapping[str, str] | None = None
        self.identify = identify
        # A dependency that returns the arguments that `identify` takes besides the user, if it has
        # any.
        self.extras = identify and _extras_of(identify)

    def realm_of(self, dependency: Any) -> str:
        assert self.realms is not None
        return self.realms[self.authenticators[self.dependencies.index(dependency)].name]

    async def to_caller(self, user: Any, extras: dict[str, Any]) -> Caller | None:
        """Turn an authenticator's result into a `Caller`, or None for an anonymous caller."""
        caller = user
        if self.identify is not None:
            # A blocking `identify` with dependencies may query a database, so it runs in a thread.
            # Without them it only reads the user's fields, which is not worth a thread.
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


def _by_name(authenticate: Authenticate) -> dict[str, Dependency]:
    """Name each authenticator: by its key in a dict, or else after its function."""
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
    """Return a dependency that collects `identify`'s arguments after the first, if it has any."""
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
    """Whether the parameter says where its value comes from.

    FastAPI would fill any other from the query string, and so let a client pick its own tenant.
    """
    annotation = getattr(parameter.annotation, "__value__", parameter.annotation)
    markers = (params.Depends, params.Param, params.Body)
    if any(isinstance(each, markers) for each in (parameter.default, *get_args(annotation))):
        return True
    kinds = annotation.__mro__ if isinstance(annotation, type) else ()
    # FastAPI supplies its own types, such as `Request` and `Response`, without a marker.
    return any(kind.__module__.startswith(("starlette.", "fastapi.")) for kind in kinds)
