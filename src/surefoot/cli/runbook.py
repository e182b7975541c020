"""`surefoot runbook`: what to do about an error code that appears in the log."""

import re
from pathlib import Path

import click

# In a checkout, this file is a symlink to the manual's page. A wheel has a copy of the page.
_PAGE = Path(__file__).with_name("runbooks.md")


@click.command("runbook", epilog="Example: surefoot runbook RATE_LIMIT_EXCEEDED")
@click.argument("code")
def command(code: str) -> None:
    """Print the runbook of an error CODE: what it means, and what to do."""
    _, *sections = re.split(r"^## ", _PAGE.read_text("utf-8"), flags=re.MULTILINE)
    runbooks = {section.partition("\n")[0].upper(): section for section in sections}
    if (runbook := runbooks.get(code.strip().upper())) is None:
        raise click.ClickException(f"{code} has no runbook; these do: {', '.join(runbooks)}.")
    # The links lead to other pages of the manual, so a terminal gets only their text.
    click.echo(re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", runbook).strip())
