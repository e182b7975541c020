"""`surefoot openapi`: write the snapshot that `surefoot check` compares with."""

from pathlib import Path

import click

from surefoot.cli.loading import load_installed
from surefoot.openapi.snapshot import render_snapshot

SNAPSHOT_FILE = Path("openapi.json")


@click.command("openapi", epilog="Example: surefoot openapi main:app")
@click.argument("app")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default=SNAPSHOT_FILE,
    show_default=True,
    help="The file to write, or - for standard output.",
)
def command(app: str, output: Path) -> None:
    """Write an app's OpenAPI document, as a snapshot to commit."""
    content = render_snapshot(load_installed(app)).encode()
    if str(output) == "-":
        click.echo(content, nl=False)
        return
    # Do not parse the existing file: a snapshot with a merge conflict must be replaceable.
    if output.is_file() and (present := output.read_bytes()) and b'"openapi"' not in present:
        raise click.ClickException(f"{output} is not a snapshot; choose another with --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(content)
    click.echo(f"Wrote {output}.", err=True)
