"""The document as a file to commit."""

import json
from pathlib import Path

from surefoot.core.errors import ConfigurationError
from surefoot.openapi.references import Json, redirect
from surefoot.openapi.schemas import pascal_case
from surefoot.web.installed_app import InstalledApp


def take_snapshot(installed: InstalledApp) -> Json:
    """A mounted app serves a document of its own, but its routes can break clients just as well."""
    document: Json = json.loads(json.dumps(installed.app.openapi()))
    for mounted in installed.mounted:
        prefix = mounted.table.prefix.removeprefix(installed.table.prefix)
        _absorb(document, take_snapshot(mounted), prefix)
    return document


def render_snapshot(installed: InstalledApp) -> str:
    return json.dumps(take_snapshot(installed), indent=2, ensure_ascii=False) + "\n"


def read_snapshot(path: Path) -> Json:
    try:
        # As bytes, so that a byte order mark or a shell's UTF-16 is understood.
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or "openapi" not in document:
        raise ConfigurationError(f"{path} is not an OpenAPI document in JSON.")
    return document


def _absorb(document: Json, other: Json, prefix: str) -> None:
    targets = {}
    for section, components in other.get("components", {}).items():
        shelf = document.setdefault("components", {}).setdefault(section, {})
        for name, component in components.items():
            # Requirements name a security scheme without a reference, so it keeps its name.
            unique = name if section == "securitySchemes" else f"{pascal_case(prefix)}.{name}"
            shelf.setdefault(unique, component)
            targets[f"#/components/{section}/{name}"] = f"#/components/{section}/{unique}"
    redirect(other, targets)
    for path, item in other.get("paths", {}).items():
        document.setdefault("paths", {}).setdefault(prefix + path, item)
