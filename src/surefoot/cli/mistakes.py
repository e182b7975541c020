"""What a user can put right is told in one line. A fault in a program keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from surefoot.core.errors import ApiError, ConfigurationError

# From 8.2, click raises a usage error to show the help of a group that was given no arguments.
_SHOWS_HELP = getattr(click.exceptions, "NoArgsIsHelpError", ())


@contextmanager
def in_one_line() -> Iterator[None]:
    try:
        yield
    except _SHOWS_HELP:
        raise
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise click.UsageError(_flat(error.format_message()) + hint) from None
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        if (line := _describe(error)) is None:
            raise
        raise click.ClickException(_flat(line)) from None


def _describe(error: Exception) -> str | None:
    if isinstance(error, ConfigurationError | ApiError):
        return str(error)
    # Imported late, as `--help` needs no SQLAlchemy.
    from surefoot.db.faults import error_state, explain

    if error_state(error) or explain(error):
        return f"The database cannot be used: {getattr(error, 'orig', error)}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None


def _flat(text: str) -> str:
    return " ".join(text.split())
