"""Surefoot installed on one app: finds its routes, and keeps up when more are added."""

from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute, RouteContext, iter_route_contexts
from starlette.routing import Host, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from surefoot.core.errors import ApiError, ConfigurationError
from surefoot.core.logs import install_logging, logger
from surefoot.db.commits import listen_for_commits
from surefoot.db.versioned import note_versioned_rows
from surefoot.fastapi import compat
from surefoot.fastapi.openapi import install_openapi
from surefoot.fastapi.routes import KEYED_METHODS, ApiPlan, Plan
from surefoot.fastapi.setup import Setup
from surefoot.fastapi.stack import build_stack
from surefoot.runtime import Runtime

_METHOD_ORDER = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def site_of(app: Any) -> "InstalledApp | None":
    site: InstalledApp | None = getattr(getattr(app, "state", None), "surefoot_site", None)
    return site


class InstalledApp:
    def __init__(self, setup: Setup, app: FastAPI, prefix: str = "") -> None:
        self.setup, self.app, self.prefix = setup, app, prefix
        self.plans: list[Plan] = []
        # The sites of the FastAPI apps that are mounted in this one.
        self.mounted: list[InstalledApp] = []
        self._routers: list[APIRouter] = []
        self._stamp = -1
        # The app's own `max_body_size`, which Surefoot enforces in FastAPI's place.
        self.max_body_size: int | None = None
        self._warned: set[str] = set()

    def install(self) -> None:
        app = self.app
        if site_of(app) is not None:
            raise ConfigurationError("Surefoot is installed on this app already.")
        app.state.surefoot_site = self
        install_logging()
        if self.setup.envelope:
            note_versioned_rows()
        install_openapi(self)
        build = app.build_middleware_stack
        app.build_middleware_stack = lambda: build_stack(self, build)  # type: ignore[method-assign]
        app.middleware_stack = None

    async def runtime(self) -> Runtime:
        self.refresh()
        runtime = await self.setup.service.runtime()
        if self not in runtime.serves:
            runtime.serves.add(self)
            self.setup.service.operations.serve(runtime)
        return runtime

    def serving_runtime(self) -> Runtime | None:
        """`runtime`, where that has nothing left to wait for."""
        self.refresh()
        runtime = self.setup.service.current_runtime()
        return runtime if runtime and self in runtime.serves else None

    def refresh(self) -> None:
        """Make a plan for every route that has none. It needs no database."""
        if compat.routes_stamp(self._routers) == self._stamp:
            return
        self.plans, self.mounted = [], []
        for context in iter_route_contexts(self.app.routes):
            route = compat.served_by(context)
            if isinstance(getattr(route, "app", None), Plan):
                plan: Plan | None = route.app
            elif plan := self._plan(context):
                route.app = plan
            if plan is not None:
                self._check(plan)
                self.plans.append(plan)
        if self.setup.envelope:
            self._check_verbs_are_reachable()
        self._routers = list(compat.routers_under(self.app.router))
        self._stamp = compat.routes_stamp(self._routers)

    def unfuse(self) -> None:
        for part in (*self.plans, *self.mounted):
            if isinstance(part, ApiPlan | InstalledApp):
                part.unfuse()

    def body_limit(self, plan: Plan) -> int:
        limits = (plan.max_body_size, self.max_body_size)
        stated = next((limit for limit in limits if limit is not None), None)
        return self.setup.service.settings.max_body_size if stated is None else stated

    def methods_at(self, scope: Scope) -> tuple[str, list[str]]:
        """The template of the request's path, and every method that any handler takes there."""
        plans = self._plans_at(scope)
        if not plans:
            return "", []
        methods = {"OPTIONS"}.union(*(plan.methods for plan in plans))
        methods |= {"HEAD"} if "GET" in methods else set()
        ordered = [method for method in _METHOD_ORDER if method in methods]
        return plans[0].template, ordered + sorted(methods.difference(ordered))

    def refuse_if_verb(self, scope: Scope) -> None:
        """`/orders/{id}` also matches `/orders/7:cancel`, which is another route's path."""
        plans = self._plans_at(scope)
        if plans and plans[0].has_verb and all(scope["method"] not in p.methods for p in plans):
            raise ApiError("METHOD_NOT_ALLOWED")

    def read_route(self, scope: Scope) -> Any:
        """The GET route of the resource that a request addresses, custom verb or not."""
        plans = self._plans_at(scope)
        if plans and plans[0].has_verb:
            plans = self._plans_at({**scope, "path": scope["path"].rpartition(":")[0]})
        return next((p.route for p in plans if "GET" in p.methods and p.wiring), None)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _plans_at(self, scope: Scope) -> list[Plan]:
        path = compat.get_route_path(scope)
        plans = [plan for plan in self.plans if plan.methods and plan.route.path_regex.match(path)]
        return [plan for plan in plans if plan.has_verb] or plans

    def _plan(self, context: RouteContext) -> Plan | None:
        route, app = context.original_route, self.app
        if isinstance(route, APIRoute):
            return ApiPlan(context, self.prefix, self.setup)
        if isinstance(route, Route):
            docs = (
                app.openapi_url,
                app.docs_url,
                app.redoc_url,
                app.swagger_ui_oauth2_redirect_url,
            )
            return Plan(context, self.prefix, wraps_responses=context.path not in docs)
        if not isinstance(route, Mount | Host):
            return None
        mounted = getattr(route, "_base_app", route.app)
        if isinstance(mounted, FastAPI):
            if (site := site_of(mounted)) is None:
                site = InstalledApp(self.setup, mounted, self.prefix + (context.path or ""))
                site.install()
            site.refresh()
            self.mounted.append(site)
            return None
        if isinstance(mounted, APIRouter):
            raise ConfigurationError(
                f"The router mounted at {context.path} cannot be protected; use include_router()."
            )
        if isinstance(mounted, StaticFiles):
            return Plan(context, self.prefix, wraps_responses=False, rate_limited=False)
        return Plan(context, self.prefix, wraps_responses=False)

    def _check(self, plan: Plan) -> None:
        if not isinstance(plan, ApiPlan):
            return
        for code in plan.policy.errors:
            if self.setup.service.errors.entry(ApiError(code)) is None:
                raise ConfigurationError(
                    f"{plan.span} declares the error {code}, which is not registered; "
                    "pass it in Surefoot(errors=[...])."
                )
        if not self.setup.envelope and (option := plan.policy.needing_envelope()):
            raise ConfigurationError(
                f"{plan.span} sets {option}=, which does nothing with envelope=False; remove it."
            )
        if plan.policy.ttl is not None:
            self.setup.service.settings.check_ttl(plan.policy.ttl, f"The ttl of {plan.span}")
        if (
            plan.methods & KEYED_METHODS
            and plan.wiring.authenticators
            and not plan.is_transactional
        ):
            listen_for_commits()
        for scheme in plan.unregistered_schemes():
            self.warn_once(
                f"The security scheme {scheme} is not part of any `authenticate` dependency, "
                "so its callers count as anonymous."
            )

    def _check_verbs_are_reachable(self) -> None:
        """The router takes the first match, and would hand `7:cancel` to a handler as an id."""
        for position, verb in enumerate(self.plans):
            for plain in self.plans[:position] if verb.has_verb else ():
                if plain.hides(verb):
                    raise ConfigurationError(
                        f"Add {verb.span} before {plain.span}, which hides it."
                    )
