"""Each recipe of the manual runs as a program of its own, on PostgreSQL."""

import os
import re
import subprocess
import sys

import pytest

from tests.test_docs import ROOT

PAGE = (ROOT / "docs" / "howto" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```py\w*\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_runs(title, postgres_url, tmp_path):
    (tmp_path / "recipe.py").write_text(code := RECIPES[title])
    runner = ["-m", "pytest"] if "import pytest" in code else []
    url = postgres_url.replace("postgresql:", "postgresql+psycopg:")
    ran = subprocess.run(
        [sys.executable, *runner, "recipe.py"],
        cwd=tmp_path,
        env={**os.environ, "APP_DATABASE_URL": url},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
