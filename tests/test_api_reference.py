"""The API reference has every public name, and everything in it has a docstring."""

import ast
import inspect
import pkgutil
import re
from functools import cache, cached_property
from itertools import pairwise
from typing import Annotated, get_origin

import pytest

from tests.test_docs import ROOT
from tests.test_surface import PACKAGE, PUBLIC

LISTED = [
    name
    for page in sorted((ROOT / "docs" / "api").glob("*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]


@cache
def assignments_with_docstrings():
    """A type alias has no `__doc__` of its own, so its docstring is looked for in the source."""
    return {
        ast.unparse(statement.targets[0])
        for path in PACKAGE.rglob("*.py")
        for statement, following in pairwise(ast.parse(path.read_text()).body)
        if isinstance(statement, ast.Assign)
        and isinstance(following, ast.Expr)
        and isinstance(following.value, ast.Constant)
    }


def own_members(cls):
    """Public methods and properties, but not those that override another library's."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("surefoot.")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    return {
        name: member
        for base in reversed(ours)
        for name, member in vars(base).items()
        if not name.startswith("_") and name not in theirs
        if inspect.isfunction(member) or isinstance(member, property | cached_property)
    }


def test_every_public_name_is_in_the_reference():
    assert PUBLIC - set(LISTED) == set()


@pytest.mark.parametrize("name", LISTED)
def test_a_name_in_the_reference_has_a_docstring(name):
    found = pkgutil.resolve_name(name)
    if get_origin(found) is Annotated:
        assert name.rpartition(".")[2] in assignments_with_docstrings()
    elif inspect.isclass(found):
        # A dataclass or a named tuple without a docstring is given its signature as one.
        assert found.__doc__ and not found.__doc__.startswith(f"{found.__name__}(")
        assert [name for name, member in own_members(found).items() if not member.__doc__] == []
    else:
        assert found.__doc__
