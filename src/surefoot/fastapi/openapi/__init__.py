"""The OpenAPI document: FastAPI's own, amended to say what each route really does."""

from collections.abc import Callable

from surefoot.fastapi.app import InstalledApp
from surefoot.fastapi.openapi.document import amend
from surefoot.fastapi.openapi.references import Json


def amending(installed: InstalledApp, generate: Callable[[], Json]) -> Callable[[], Json]:
    def openapi() -> Json:
        # The gates reorder dependencies, and the document must not depend on when it is read.
        installed.refresh()
        return amend(generate(), installed)

    return openapi
