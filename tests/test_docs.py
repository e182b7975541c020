"""Every Python example in the manual runs, and every link between its pages leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OTHER_PAGES = [
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "tests" / "torture" / "README.md",
]
SETUP = ROOT / "docs" / "howto" / "setup.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def program(page):
    """A page that continues the basic service runs after it."""
    continues = re.search(r"\[the basic service\]\([\w./]*setup\.md\)", page.read_text())
    before = examples(SETUP) if continues else []
    return "\n\n".join([*before, *examples(page)])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "example.py").write_text(program(page))
    ran = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env={**os.environ, "APP_DATABASE_URL": "sqlite:///app.db"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr


def test_no_example_goes_untested():
    """A block marked `py` does not run above, so its page needs a test of its own."""
    marked = {page.name for page in PAGES if "```py\n" in page.read_text()}
    assert marked == {"tutorial.md", "recipes.md"}


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    listed = set(re.findall(r"\]\((docs/[^)#]+\.md)", readme.read_text()))
    assert listed == {name_of(page) for page in pages}
