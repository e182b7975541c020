"""Finding the user's application from `module:name`, as uvicorn does."""

import os
import sys
from functools import reduce
from importlib import import_module
from typing import Any

# Tracing libraries replace `fastapi.FastAPI` with a subclass, so import the original class.
from fastapi.applications import FastAPI

from surefoot.app import Surefoot
from surefoot.core.errors import ConfigurationError
from surefoot.service import Service
from surefoot.web.installed_app import InstalledApp, installed_on


def load(target: str) -> Any:
    """Import `package.module:name` from the working directory. `package/module.py` works too."""
    path, _, name = target.strip().rpartition(":")
    module_name = ".".join(os.path.normpath(path).removesuffix(".py").split(os.sep))
    if not (name and all(module_name.split("."))):
        raise ConfigurationError(f"{target!r} must have the form module:name, such as main:app.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"There is no module {module_name} in {os.getcwd()} or among installed packages."
            ) from None
        raise ConfigurationError(f"{module_name} cannot be imported: {error}.") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ConfigurationError(f"The module {module_name} has nothing named {name}.") from None


def load_installed(target: str) -> InstalledApp:
    """Load a FastAPI app, and return what Surefoot has installed on it."""
    app = loaded = load(target)
    # Unwrap any ASGI middleware. By convention, it keeps the app that it wraps as `app`.
    while not isinstance(app, FastAPI) and hasattr(app, "app"):
        app = app.app
    if not isinstance(app, FastAPI):
        raise ConfigurationError(f"{target} is a {type(loaded).__name__}, not a FastAPI app.")
    if (installed := installed_on(app)) is None:
        raise ConfigurationError(f"Surefoot is not installed on {target}; call install(app).")
    return installed


def load_service(target: str) -> Service:
    """Load a FastAPI app or a `Surefoot`, and return its `Service`."""
    if isinstance(loaded := load(target), Surefoot):
        return loaded._service
    return load_installed(target).options.service
