"""The OpenAPI document."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.web.site import Site


def install_openapi(site: "Site") -> None:
    generate = site.app.openapi

    def openapi() -> dict[str, Any]:
        # The gates reorder dependencies, and the document must not depend on when it is asked for.
        site.refresh()
        return generate()

    site.app.openapi = openapi  # type: ignore[method-assign]
