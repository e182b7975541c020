"""The OpenAPI document: FastAPI's own, amended to say what each route really does."""

from collections.abc import Callable

from surefoot.openapi.document import amend
from surefoot.openapi.references import Json
from surefoot.web.installed_app import InstalledApp


def amending(installed: InstalledApp, generate: Callable[[], Json]) -> Callable[[], Json]:
    def openapi() -> Json:
        # The gates reorder dependencies, and the document must not depend on when it is read.
        installed.refresh()
        return amend(generate(), installed)

    return openapi
