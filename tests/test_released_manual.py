"""Every Python example in a released manual still runs. Its pages are read from git's history."""

import shutil
import subprocess

import pytest

from tests import test_docs
from tests.releases.source import COMMITS


def git(*arguments):
    command = ["git", *arguments]
    return subprocess.run(command, cwd=test_docs.ROOT, capture_output=True, text=True).stdout


def pages_with_examples():
    for release, commit in COMMITS.items():
        search = ["grep", "--name-only", "^```python$", commit, "--", "README.md", "docs/*.md"]
        pages = git(*search).splitlines() if shutil.which("git") else []
        for page in pages:
            yield pytest.param(page, id=page.replace(commit, release))
        if not pages:
            reason = f"this checkout's history lacks the commit of {release}"
            yield pytest.param(None, id=release, marks=pytest.mark.skip(reason))


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_of_a_released_page_still_run(page, tmp_path):
    (copy := tmp_path / "page.md").write_text(git("show", page))
    assert test_docs.examples(copy)
    test_docs.test_the_examples_of_a_page_run_in_order(copy, tmp_path)
