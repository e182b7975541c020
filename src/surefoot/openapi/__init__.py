"""The OpenAPI document: FastAPI's own, amended with what Surefoot adds to each route.

In this package and in `check`, an `operation` is OpenAPI's word for one method of one path. It is
not one of Surefoot's long-running operations.
"""

from collections.abc import Callable

from surefoot.openapi.document import amend
from surefoot.openapi.references import Json
from surefoot.web.installed_app import InstalledApp


def amending(installed: InstalledApp, generate: Callable[[], Json]) -> Callable[[], Json]:
    """Wrap an app's `openapi` method, `generate`, so that it returns the amended document."""

    def openapi() -> Json:
        # Add Surefoot's checks to any new routes first. That reorders their dependencies, and the
        # document must be the same before and after the first request.
        installed.refresh()
        return amend(generate(), installed)

    return openapi
