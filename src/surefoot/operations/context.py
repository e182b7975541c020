"""What an operation's function can ask for and tell."""

import re

from surefoot.core.caller import Caller
from surefoot.core.keyring import Keyring
from surefoot.operations.files import OperationFile, Spool
from surefoot.operations.sealing import Starter

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[ -~]+", re.ASCII)


class Stopped(BaseException):
    """Unwinds a function that must stop. Like a cancellation, `except Exception` lets it by."""


class OperationContext:
    """Given to the parameter named `context`. No method needs `await`."""

    def __init__(self, id: str, starter: Starter, keyring: Keyring, spool: Spool | None) -> None:
        self.id = id
        # The item that a batch is at; 0 elsewhere.
        self.index = 0
        self._starter, self._keyring, self._spool = starter, keyring, spool
        self._files: dict[str, OperationFile] = {}
        self._progress: tuple[int, int | None] | None = None
        self._must_stop = False

    @property
    def caller(self) -> Caller:
        """Who started it, as a plain `Caller`."""
        if self._starter.caller is None:
            raise LookupError("This operation was started anonymously; pass caller= to start().")
        return self._starter.caller

    @property
    def derived_key(self) -> str:
        """An idempotency key for outside calls: the same on every attempt, and one to an item."""
        return self._keyring.uuid("operation key", self.id, str(self.index))

    def progress(self, done: int, total: int | None = None) -> None:
        """Tell pollers how far it is. It is cheap enough to call for every row."""
        self.check_cancelled()
        self._progress = (int(done), None if total is None else int(total))

    def check_cancelled(self) -> None:
        """End the function here if it was cancelled, or if its worker is shutting down."""
        if self._must_stop:
            raise Stopped

    def file(self, name: str, media_type: str = "application/octet-stream") -> OperationFile:
        """Begin a file that the caller can download once the operation has succeeded."""
        if self._spool is None:
            raise TypeError("An item of a batch cannot make a file.")
        if not _FILE_NAME.fullmatch(name) or name in self._files:
            raise ValueError(f"A file needs a name of its own, such as report.csv, not {name!r}.")
        if not _MEDIA_TYPE.fullmatch(media_type):
            raise ValueError(f"{media_type!r} is not a media type, such as text/csv.")
        url = f"{self._starter.status_url(self.id)}/files/{name}"
        self._files[name] = OperationFile(self._spool, url, media_type)
        return self._files[name]
