"""The snapshot: the OpenAPI document as a file that a project commits and compares with."""

import json
from pathlib import Path

from surefoot.core.errors import ConfigurationError
from surefoot.openapi.references import Json, rewrite_references
from surefoot.openapi.schemas import pascal_case
from surefoot.web.installed_app import InstalledApp


def take_snapshot(installed: InstalledApp) -> Json:
    """Return a copy of the app's document, with the routes of its mounted apps added.

    A mounted app serves its own document, but a change to its routes breaks clients just the same.
    """
    document: Json = json.loads(json.dumps(installed.app.openapi()))
    for mounted in installed.mounted:
        prefix = mounted.table.prefix.removeprefix(installed.table.prefix)
        _merge_mounted(document, take_snapshot(mounted), prefix)
    return document


def render_snapshot(installed: InstalledApp) -> str:
    return json.dumps(take_snapshot(installed), indent=2, ensure_ascii=False) + "\n"


def read_snapshot(path: Path) -> Json:
    try:
        # Parse bytes, so that a file with a byte order mark, or in UTF-16, can be read too.
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or "openapi" not in document:
        raise ConfigurationError(f"{path} is not an OpenAPI document in JSON.")
    return document


def _merge_mounted(document: Json, other: Json, prefix: str) -> None:
    """Add a mounted app's document, `other`, with `prefix` before its paths and component names."""
    targets = {}
    for section, components in other.get("components", {}).items():
        existing = document.setdefault("components", {}).setdefault(section, {})
        for name, component in components.items():
            # A security scheme keeps its name, because operations name it without using a `$ref`.
            unique = name if section == "securitySchemes" else f"{pascal_case(prefix)}.{name}"
            existing.setdefault(unique, component)
            targets[f"#/components/{section}/{name}"] = f"#/components/{section}/{unique}"
    rewrite_references(other, targets)
    for path, item in other.get("paths", {}).items():
        document.setdefault("paths", {}).setdefault(prefix + path, item)
