"""Printing an error that the user can fix as one line. A bug keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from surefoot.core.errors import ApiError, ConfigurationError

# From 8.2, click raises a usage error to show the help of a group that was given no arguments.
_SHOWS_HELP = getattr(click.exceptions, "NoArgsIsHelpError", ())


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except _SHOWS_HELP:
        raise
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise click.UsageError(_one_line(error.format_message()) + hint) from None
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        if (line := _describe(error)) is None:
            raise
        raise click.ClickException(_one_line(line)) from None


def _describe(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None for any other."""
    if isinstance(error, ConfigurationError | ApiError):
        return str(error)
    # Import this late, so that `--help` does not load SQLAlchemy.
    from surefoot.db.faults import error_state, explain

    if error_state(error) or explain(error):
        return f"The database cannot be used: {getattr(error, 'orig', error)}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None


def _one_line(text: str) -> str:
    return " ".join(text.split())
