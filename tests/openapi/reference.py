"""Rewrites the tables of docs/reference from the code: python -m tests.openapi.reference"""

import logging
import re

from surefoot.core.errors import BUILT_IN, STATUS_CODES
from surefoot.core.settings import Settings, variable_name
from surefoot.openapi.headers import REQUEST_HEADERS, RESPONSE_HEADERS
from tests.support.server import PROJECT_ROOT

FOLDER = PROJECT_ROOT / "docs" / "reference"


def errors():
    yield "Code", "Status", "Category", "Retryable", "Logged as", "Default message"
    for entry in BUILT_IN.values():
        code = f"`{entry.code}`"
        yield (
            f"[{code}](../howto/runbooks.md#{entry.code.lower()})" if entry.runbook else code,
            entry.status or "in an operation",
            entry.category,
            "yes" if entry.retryable else "no",
            logging.getLevelName(entry.log_level),
            entry.message,
        )


def status_codes():
    yield "Code", "Status", "Category"
    for entry in STATUS_CODES.values():
        yield f"`{entry.code}`", entry.status, entry.category


def headers(registry):
    return [("Header", "Meaning"), *((f"`{name}`", meaning) for name, meaning in registry.items())]


def settings():
    yield "Variable", "Default", "Meaning"
    for name, field in Settings.model_fields.items():
        default = "unset" if field.default is None else f"`{field.default}`"
        yield f"`{variable_name(name)}`", default, field.description


def table(rows):
    lines = [[str(cell).replace("|", r"\|") for cell in row] for row in rows]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


TABLES = {
    "errors": errors,
    "status codes": status_codes,
    "request headers": lambda: headers(REQUEST_HEADERS),
    "response headers": lambda: headers(RESPONSE_HEADERS),
    "settings": settings,
}
PLACE = re.compile(r"(<!-- generated: ([a-z ]+)\..*\n)(?:\|.*\n)*")


def rewritten(page):
    return PLACE.sub(lambda place: place[1] + table(TABLES[place[2]]()), page)


if __name__ == "__main__":
    for path in FOLDER.glob("*.md"):
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
