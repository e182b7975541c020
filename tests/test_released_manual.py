"""Every Python example in a released manual still runs. Its pages are read from git's history."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COMMITS = {"0.1.0": "1e8efaf21840d59fea5a6df8b3d3a05b4f32e7cc"}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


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
    examples = re.findall(r"^```python\n(.*?)^```", git("show", page), re.DOTALL | re.MULTILINE)
    assert examples
    (tmp_path / "example.py").write_text("\n\n".join(examples))
    ran = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env={**os.environ, "APP_DATABASE_URL": "sqlite:///app.db"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
