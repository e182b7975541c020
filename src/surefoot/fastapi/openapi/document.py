"""Amending FastAPI's document, one operation at a time."""

import re

from surefoot.core.quantities import format_duration
from surefoot.fastapi.app import InstalledApp
from surefoot.fastapi.openapi import facts
from surefoot.fastapi.openapi.deprecations import add_deprecation
from surefoot.fastapi.openapi.failures import ERROR_CODES, add_failures
from surefoot.fastapi.openapi.headers import header_parameter
from surefoot.fastapi.openapi.references import (
    METHODS,
    Json,
    operations,
    resolve,
    schemas_in_use,
    share,
)
from surefoot.fastapi.openapi.schemas import rename_generics
from surefoot.fastapi.openapi.successes import amend_successes
from surefoot.http import media
from surefoot.http.route import RouteInfo

KEY_TTL = "x-ttl-seconds"

_PATCH_NOTE = (
    "The body is plain `application/json`. This is not JSON Merge Patch or JSON Patch: "
    "`application/merge-patch+json` and `application/json-patch+json` get 415."
)
_FIELDS_NOTE = "An absent field is left alone, `null` clears it, and a value replaces it."


def amend(document: Json, site: "InstalledApp") -> Json:
    """In place and at most once, as apps keep the document, change it and hand it back."""
    plans, envelope = _documented_plans(site), site.options.envelope
    pending = [
        (operation, plans[method, path], method)
        for method, path, operation in operations(document)
        if (method, path) in plans and ERROR_CODES not in operation
    ]
    if not pending:
        return document
    service = site.options.service
    errors, default_ttl = service.errors, service.settings.idempotency_ttl
    if envelope:
        rename_generics(document)
    used_before = schemas_in_use(document)

    for operation, plan, method in pending:
        operation.setdefault("responses", {})
        amend_successes(document, operation, plan, method, envelope)
        add_failures(
            document, operation, plan, method, errors, envelope, service.settings.rate_limit
        )
        operation["responses"] = dict(sorted(operation["responses"].items()))
        if plan.is_keyed(method):
            _add_key(document, operation, plan, plan.policy.ttl or default_ttl)
        if envelope:
            _add_conventions(document, operation, plan, method)
        if plan.deprecation and (envelope or plan.policy.deprecated):
            add_deprecation(document, operation, plan.deprecation)
        _add_other_ways_in(document, operation, plan)
        if len(plan.methods) > 1:
            _give_own_id(operation, plan, method)

    _tidy(document, orphans=used_before - schemas_in_use(document))
    return document


def _documented_plans(site: "InstalledApp") -> dict[tuple[str, str], RouteInfo]:
    """By method and path, as in the site's own document."""
    plans = [plan for plan in site.table.routes if plan.has_gates]
    plans.sort(key=lambda plan: plan.source.include_in_schema)
    return {(method, plan.source.path_format): plan for plan in plans for method in plan.methods}


def _add_key(document: Json, operation: Json, plan: RouteInfo, ttl: float) -> None:
    key = header_parameter("Idempotency-Key", required=plan.policy.key == "required")
    key["description"] += f" A key expires after {format_duration(ttl)}."
    key[KEY_TTL] = int(ttl) if ttl == int(ttl) else ttl
    if not plan.is_authenticated:
        key["description"] += " **This route is anonymous, so it refuses any key with 400.**"
    if (own := _find_header(document, operation, "Idempotency-Key")) is not None:
        operation["parameters"].remove(own)
        key["required"] |= resolve(document, own).get("required", False)
    operation.setdefault("parameters", []).append(key)


def _add_conventions(document: Json, operation: Json, plan: RouteInfo, method: str) -> None:
    read = {
        "If-Match": plan.evaluates_if_match,
        "If-None-Match": "304" in operation["responses"],
        "X-Api-Version": facts.reads_api_version(plan),
    }
    for name, is_read in read.items():
        if is_read and _find_header(document, operation, name) is None:
            required = name == "If-Match" and plan.requires_if_match_on(frozenset([method]))
            label = f"{name}-Required" if required else name
            parameter = share(document, "parameters", label, header_parameter(name, required))
            operation.setdefault("parameters", []).append(parameter)

    if method == "PATCH" and set(plan.takes) == {media.JSON}:
        is_derived = facts.takes_patch_model(plan)
        notes = [operation.get("description"), _PATCH_NOTE, _FIELDS_NOTE if is_derived else None]
        operation["description"] = "\n\n".join(filter(None, notes))


def _add_other_ways_in(document: Json, operation: Json, plan: RouteInfo) -> None:
    """The routes of operations have a hidden twin for each further way to authenticate."""
    for twin in getattr(plan.source, "others", ()):
        for scheme in facts.security_schemes(twin.dependant):
            definition = scheme.model.model_dump(mode="json", by_alias=True, exclude_none=True)
            document["components"].setdefault("securitySchemes", {})[scheme.scheme_name] = (
                definition
            )
            if {scheme.scheme_name: []} not in operation.setdefault("security", []):
                operation["security"].append({scheme.scheme_name: []})


def _find_header(document: Json, operation: Json, name: str) -> Json | None:
    parameters: list[Json] = operation.get("parameters", [])
    for parameter in parameters:
        found = resolve(document, parameter)
        if (found.get("in"), found.get("name", "").lower()) == ("header", name.lower()):
            return parameter
    return None


def _give_own_id(operation: Json, plan: RouteInfo, method: str) -> None:
    """FastAPI gives all the methods of a route one id, ending in whichever a set yields first."""
    if "operationId" in operation:
        stem = re.sub(f"_({'|'.join(plan.methods).lower()})$", "", operation["operationId"])
        operation["operationId"] = f"{stem}_{method.lower()}"


def _tidy(document: Json, orphans: set[str]) -> None:
    """Drop the schemas that were replaced, and leave no order to chance."""
    components = document["components"]
    for name in orphans:
        components["schemas"].pop(name, None)
    for section in components.keys() & {"schemas", "responses", "parameters", "headers"}:
        components[section] = dict(sorted(components[section].items()))
    for item in document["paths"].values():
        for method in METHODS:
            if method in item:
                item[method] = item.pop(method)
