"""The manual shows every public name, and neither it nor the sample needs any other."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import surefoot
import surefoot.client
import surefoot.testing
from tests.test_docs import PAGES

PACKAGE = Path(surefoot.__file__).parent
MEMBERS = {name for name in vars(surefoot.Surefoot) if not name.startswith("_")}
PUBLIC = {
    *(f"surefoot.{name}" for name in surefoot.__all__),
    *(f"surefoot.client.{name}" for name in surefoot.client.__all__),
    *(f"surefoot.testing.{name}" for name in surefoot.testing.__all__),
}

MANUAL = "\n".join(page.read_text() for page in PAGES)
CODE_IN_MANUAL = "\n".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))
SAMPLE = "\n".join(
    path.read_text()
    for pattern in ("sample/**/*.py", "cli/template/**/*.py.tmpl")
    for path in PACKAGE.glob(pattern)
)


def imported_in(text):
    statements = re.findall(r"from (surefoot[\w.]*) import (\([^)]*\)|.*)", text)
    return {
        f"{module}.{name}"
        for module, names in statements
        for name in re.findall(r"\w+", re.sub(r"#.*| as \w+", "", names))
        if not module.startswith("surefoot.sample")
    }


def test_the_manual_shows_every_public_name():
    names = {name.rpartition(".")[2] for name in PUBLIC}
    assert names - set(re.findall(r"\w+", CODE_IN_MANUAL)) == set()


def test_the_manual_shows_every_method_of_surefoot():
    assert MEMBERS - set(re.findall(r"\bsurefoot\.(\w+)", CODE_IN_MANUAL)) == set()


@pytest.mark.parametrize("text", [MANUAL, SAMPLE], ids=["manual", "sample"])
def test_only_public_names_are_used(text):
    imported = imported_in(text)
    assert "surefoot.Surefoot" in imported
    assert imported - PUBLIC == set()
    assert re.findall(r"\bsurefoot\._\w+", text) == []


def test_type_checkers_see_the_names_that_load():
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    declared = {
        name.asname: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("surefoot.")
        for name in node.names
    }
    assert declared.keys() == set(surefoot.__all__)
    for name, module in declared.items():
        assert getattr(surefoot, name) is getattr(import_module(module), name)
