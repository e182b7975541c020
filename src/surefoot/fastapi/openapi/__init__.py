"""The OpenAPI document: FastAPI's own, amended to say what each route really does."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from surefoot.fastapi.openapi.document import amend
from surefoot.fastapi.openapi.references import Json

if TYPE_CHECKING:
    from surefoot.fastapi.app import InstalledApp


def install_openapi(site: "InstalledApp") -> None:
    def amending(generate: Callable[[], Json]) -> Callable[[], Json]:
        def openapi() -> Json:
            # The gates reorder dependencies, and the document must not depend on when it is read.
            site.refresh()
            return amend(generate(), site)

        return openapi

    app, kind = site.app, type(site.app)
    current = amending(app.openapi)

    def replace(_app: object, generate: Callable[[], Json]) -> None:
        nonlocal current
        current = amending(generate)

    # FastAPI's way to customise the document is to assign `app.openapi`. Only a property sees that.
    app.__class__ = type(kind.__name__, (kind,), {"openapi": property(lambda _: current, replace)})
