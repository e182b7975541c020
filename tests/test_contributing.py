"""The paths and names that CONTRIBUTING.md mentions exist, and its map has every package."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "surefoot"
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
TOUR = GUIDE[GUIDE.index("## The packages") :]


def is_path(quoted):
    return re.fullmatch(r"[\w./-]+(/|\.py|\.sql)|src/\w+", quoted) is not None


def locate(path):
    return (ROOT if path.startswith(("src/", "tests/")) else SOURCE) / path


def definitions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name
        if isinstance(child, ast.ClassDef):
            yield from definitions(child, f"{child.name}.")
        if isinstance(child, ast.Assign):
            yield from (prefix + ast.unparse(target) for target in child.targets)


def test_each_path_exists():
    paths = [quoted for quoted in re.findall(r"`(.+?)`", TOUR) if is_path(quoted)]
    assert paths
    assert [path for path in paths if not locate(path).exists()] == []


def test_each_name_is_defined_in_the_file_that_was_mentioned_last():
    file, names = None, []
    for quoted in re.findall(r"`(.+?)`", GUIDE[GUIDE.index("## One keyed write") :]):
        if is_path(quoted):
            file = quoted
        elif re.fullmatch(r"[\w.]+", quoted):
            names.append((file, quoted))
    assert names
    missing = [
        (file, name)
        for file, name in names
        if name not in definitions(ast.parse(locate(file).read_text()))
    ]
    assert missing == []


def test_the_map_has_every_package():
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", TOUR, re.MULTILINE))
    packages = {f"{path.parent.name}/" for path in SOURCE.glob("*/__init__.py")}
    modules = {path.name for path in SOURCE.glob("[!_]*.py")}
    assert set(re.findall(r"`(.+?)`", first_column)) == packages | modules
