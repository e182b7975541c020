"""`InstalledApp`, which finds and protects an app's routes, also those that are added later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter
from fastapi.applications import FastAPI
from fastapi.routing import APIRoute
from starlette.routing import Host, Mount, Route
from starlette.staticfiles import StaticFiles

from surefoot.core.errors import ConfigurationError
from surefoot.idempotency import aliases
from surefoot.runtime import Runtime
from surefoot.service import Service
from surefoot.web import compat
from surefoot.web.authentication import Authentication
from surefoot.web.dependencies import SessionDependencies
from surefoot.web.dependency_tree import Wiring
from surefoot.web.mounts import apps_behind, holds_fastapi
from surefoot.web.policy import Policy
from surefoot.web.protected import GatedRoute, ProtectedRoute, protection_of
from surefoot.web.routes import RouteInfo, RouteTable


@dataclass
class Options:
    """The parts of one `Surefoot` object that every app it is installed on shares."""

    service: Service
    authentication: Authentication
    sessions: SessionDependencies
    envelope: bool
    # Wraps the function that generates an app's OpenAPI document.
    amend_openapi: Callable[["InstalledApp", Callable[[], Any]], Callable[[], Any]]

    def wire(self, root: compat.Dependant, overrides: Mapping[Any, Any]) -> Wiring:
        """Analyse a route's dependency tree, under these `dependency_overrides`."""
        return Wiring(root, self.authentication, self.sessions.by_kind, overrides)


def installed_on(app: Any) -> "InstalledApp | None":
    """Return the app's `InstalledApp`, or None if Surefoot is not installed on it."""
    installed: InstalledApp | None = getattr(getattr(app, "state", None), "surefoot_app", None)
    return installed


class InstalledApp:
    """Surefoot's state for one FastAPI app. Each mounted FastAPI app has its own."""

    def __init__(
        self,
        options: Options,
        app: FastAPI,
        parent: "InstalledApp | None",
        install: Callable[[FastAPI, "InstalledApp"], "InstalledApp"],
    ) -> None:
        """`install` is called for each FastAPI app that is found mounted in this app."""
        if installed_on(app) is not None:
            raise ConfigurationError("Surefoot is installed on this app already.")
        app.state.surefoot_app = self
        self.options = options
        self.app = app
        # The app that this app is mounted in. None if the user called `install` on this app.
        self.parent = parent
        self.table = RouteTable(options.envelope)
        self.routes: list[ProtectedRoute] = []
        self.mounted: list[InstalledApp] = []
        self._install = install
        self._routers: list[APIRouter] = []
        # `compat.routes_stamp` as it was when the routes were last protected.
        self._stamp = -1
        # The runtime for which `runtime()` has finished preparing the current routes.
        self._started: Runtime | None = None

    def ready_runtime(self) -> Runtime | None:
        """Return the runtime without waiting, or None if `runtime()` has to be awaited first."""
        if compat.routes_stamp(self._routers) != self._stamp:
            return None
        runtime = self.options.service.current_runtime()
        return runtime if runtime is self._started else None

    async def runtime(self) -> Runtime:
        """Protect any new routes, start the service on this event loop, and return its runtime."""
        self.refresh()
        service, stamp = self.options.service, self._stamp
        runtime = await service.runtime()
        await self._load_aliases(runtime)
        self.table.has_authentication = bool(self.options.authentication.authenticators)
        if runtime.settings.operations_runner:
            service.operations.serve(runtime.operations)
        if stamp == self._stamp:
            self._started = runtime
        return runtime

    def refresh(self, *, again: bool = False) -> None:
        """Protect every route that is not protected yet. This needs no database.

        With `again`, look at the routes even if none has been added, as another library may have
        rebuilt some of them.
        """
        if compat.routes_stamp(self._routers) == self._stamp and not again:
            return
        routers = list(compat.routers_under(self.app.router))
        self.mounted, self._started = [], None
        self.routes = list(self._protect(self.app.routes, self.table.prefix, routers))
        self.table.routes = [route.declared for route in self.routes]
        if self.table.envelope:
            compat.answer_head([route.source for route in self.table.routes if route.has_gates])
        self._exempt_token_routes()
        self.table.check(self.options.service.settings, self.options.service.errors)
        for route in self.routes:
            for scheme in route.unregistered_schemes():
                self.table.warn_once(
                    f"A route uses the security scheme {scheme} but no `authenticate` dependency, "
                    "so its callers count as anonymous."
                )
        self._routers = routers
        self._stamp = compat.routes_stamp(routers)

    def _protect(
        self,
        routes: Sequence[Any],
        prefix: str,
        routers: list[APIRouter],
        is_own: bool = True,
        host: str = "",
    ) -> Iterator[ProtectedRoute]:
        """Protect these routes. `is_own` is false inside a mounted Starlette app or router."""
        for declared, route in compat.served_routes(routes):
            template = prefix + getattr(route, "path_format", "")
            if isinstance(declared, Mount | Host):
                yield from self._protect_mount(route, prefix, template, host)
            elif (known := protection_of(route)) is not None:
                yield known
            elif isinstance(declared, APIRoute) and is_own:
                yield GatedRoute(
                    declared,
                    route,
                    self.options.wire,
                    self.options.service,
                    template=template,
                    own_dependencies=compat.own_dependencies(declared, routers),
                )
            elif isinstance(declared, APIRoute):
                raise ConfigurationError(
                    f"The router mounted at {prefix} cannot be protected; use include_router()."
                )
            elif isinstance(declared, Route):
                is_docs_page = is_own and route.path in self._docs_pages()
                methods = frozenset(route.methods or () if is_own else ())
                info = RouteInfo(route, template, methods, is_docs_page=is_docs_page)
                info.has_envelope = is_own and not is_docs_page
                yield ProtectedRoute(info)

    def _protect_mount(
        self, mount: Any, prefix: str, template: str, host: str
    ) -> Iterator[ProtectedRoute]:
        """Install Surefoot on each FastAPI app behind a mount. Any other mount is one route."""
        if (known := protection_of(mount)) is not None:
            yield known
            return
        outer = [each.app for each in self._with_parents()]
        apps, prefix = apps_behind(mount, outer), prefix + getattr(mount, "path", "")
        host += mount.host if isinstance(mount, Host) else ""
        ours, first = [app for app in apps if holds_fastapi(app, outer)], len(self.mounted)
        if not ours:
            is_static = bool(apps) and all(isinstance(app, StaticFiles) for app in apps)
            policy = Policy(rate_limited=not is_static)
            yield ProtectedRoute(RouteInfo(mount, template, frozenset(), policy))
        for inner in ours:
            if not isinstance(inner, FastAPI):
                yield from self._protect(inner.routes, prefix, [], is_own=False, host=host)
                continue
            if (installed := installed_on(inner)) is None:
                installed = self._install(inner, self)
                installed.table.prefix = prefix
            self.mounted.append(installed)
        for installed in self.mounted[first:]:
            # A wrapper around the mounted app is middleware too, and may commit after a handler.
            installed.table.has_middleware |= mount.app is not installed.app
            installed.table.is_under_host |= isinstance(mount, Host) or self.table.is_under_host
            # An app that was installed before it was mounted has no prefix in its route templates,
            # so its `location` must hold the mount path.
            has_prefix = installed.table.prefix == prefix
            path = "" if has_prefix else prefix.removeprefix(self.table.prefix)
            installed.table.location = self.table.location + host + path
            installed.refresh()

    def _with_parents(self) -> Iterator["InstalledApp"]:
        yield self
        yield from self.parent._with_parents() if self.parent else ()

    def _docs_pages(self) -> tuple[str | None, ...]:
        app = self.app
        return app.openapi_url, app.docs_url, app.redoc_url, app.swagger_ui_oauth2_redirect_url

    def _exempt_token_routes(self) -> None:
        """Turn the envelope off for OAuth2 token routes, whose response shape OAuth2 fixes."""
        urls = {urlsplit(url).path.strip("/") for r in self.routes for url in r.token_urls()}
        for route in self.table.routes:
            paths = {route.template.strip("/"), getattr(route.source, "path", "").strip("/")}
            if route.policy.envelope is None and "POST" in route.methods and paths & urls:
                route.has_envelope = False

    async def _load_aliases(self, runtime: Runtime) -> None:
        """Read the realms and use cases that this app's keys are stored under. See `aliases`."""
        authentication, table = self.options.authentication, self.table
        transact = runtime.pools.main.transact
        if authentication.realms is None:
            authentication.realms = await transact(
                aliases.resolve_realms, authentication.authenticators
            )
        wanted = {
            f"{method} {route.template}"
            for route in table.routes
            for method in route.methods
            if "{" in route.template and route.is_keyed(method) and route.can_scope_keys
        }
        if not wanted <= table.use_cases.keys():
            table.use_cases = await transact(aliases.resolve_use_cases, wanted)
